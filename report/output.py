"""Writing a report's files, in place of nothing but its own earlier ones.

Each file ends in a mark: the study that it shows, the bundle if it is sealed, and a checksum of all
before the mark. So a file says itself whose it is, wherever it is copied, until it is edited.
"""

import base64
import re
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qwen_lesion.prereg import Refusal
from qwen_lesion.prereg.stored import digest, sha256
from qwen_lesion.report import markdown, page
from qwen_lesion.report.document import Document
from qwen_lesion.report.result import Result
from qwen_lesion.runner import journal

MARK = re.compile(rb"qwen-lesion study=(\w+) sealed=(\w*) content=\w{16}")
PNG_END = 12  # bytes of the last chunk, which is the same in every PNG
# Version 0.1 left no mark. Its texts are known by their own words, and its plots by those texts.
OLD_REPORT = re.compile(
    r"Bundle SHA-256\W.*?(?P<bundle>[0-9a-f]{64}).*Protocol SHA-256\W.*?(?P<protocol>[0-9a-f]{64})"
    r".*Parameter fingerprint\W.*?[`>](?P<fingerprint>[0-9a-f]+)[`<].*docs/preregistration\.md",
    re.DOTALL,
)
OLD_SEALED = re.compile(r"(\*\*|<strong>)Sealed\.")
OLD_COMPARISON = re.compile(r"^(# |<h1>)\d+ lesion studies compared", re.MULTILINE)


@dataclass(frozen=True)
class Owner:
    study: str  # one protocol on one model, from its first gate to its sealed result
    sealed: str = ""  # the start of the bundle's hash, if the result is sealed
    replaces_any: bool = False

    @classmethod
    def of(cls, result: Result, replaces_any: bool) -> "Owner":
        found = result.data["provenance"]
        sealed = found["bundle_sha256"][:16] if result.data["kind"] == "sealed" else ""
        study = study_name(found["protocol_sha256"], found["model"]["fingerprint"])
        return cls(study, sealed, replaces_any)

    def objection(self, earlier: "Owner | None") -> str | None:
        """Why a file of that owner must stay, or None if this one may replace it."""
        if earlier is None:
            return "was not written by this report, or was edited since"
        if self.replaces_any:
            return None
        if earlier.study != self.study:
            return "belongs to the report of another study"
        if earlier.sealed not in ("", self.sealed):
            return "belongs to the report of a sealed result, which this one is not"
        return None


COMPARISON = Owner("comparison")  # it holds no result of its own, so any other may replace it


@dataclass(frozen=True)
class Output:
    folder: Path
    stem: str
    plots: dict[str, bytes]  # by file name
    stale: list[str]
    texts: dict[str, bytes]

    def write(self) -> None:
        """The texts go last, since they vouch for any plots that have no mark."""
        for name, data in self.plots.items():
            journal.write(self.folder / name, data)
        for name in self.stale:
            (self.folder / name).unlink(missing_ok=True)
        for name, data in self.texts.items():
            journal.write(self.folder / name, data)


def plan(document: Document, folder: Path, stem: str, known: Iterable[str], owner: Owner) -> Output:
    """What to write, and which of the `known` plots to remove. It refuses to replace another's."""
    plots = {f"{one.name}.png": marked(one.png, ".png", owner) for one in document.figures}
    texts = {
        f"{stem}{suffix}": marked(render(document).encode(), suffix, owner)
        for suffix, render in ((".md", markdown.render), (".html", page.render))
    }
    stale = []
    for name in dict.fromkeys([*texts, *plots, *(f"{plot}.png" for plot in known)]):
        path, needed = folder / name, name in texts or name in plots
        if not (path.exists() or path.is_symlink()):
            continue
        objection = owner.objection(owner_of(path, stem))
        if needed and objection:
            raise Refusal(f"{path} {objection}, so nothing was written: move it, or use --out")
        if not needed and not objection:
            stale.append(name)
    return Output(folder, stem, plots, stale, texts)


def study_name(protocol_sha256: str, fingerprint: str) -> str:
    return digest([protocol_sha256, fingerprint])[:16]


def marked(data: bytes, suffix: str, owner: Owner) -> bytes:
    mark = f"qwen-lesion study={owner.study} sealed={owner.sealed} content={sha256(data)[:16]}"
    if suffix != ".png":
        return data + f"\n<!-- {mark} -->\n".encode()
    chunk = f"tEXtComment\0{mark}".encode()
    length, check = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
    return data[:-PNG_END] + length + chunk + check + data[-PNG_END:]


def owner_of(path: Path, stem: str) -> Owner | None:
    if not path.is_file():
        return None
    data = path.read_bytes()
    if not (marks := MARK.findall(data)):
        return old_plot_owner(path, stem) if path.suffix == ".png" else old_text_owner(path)
    owner = Owner(*(part.decode() for part in marks[-1]))
    added, tail = len(marked(b"", path.suffix, owner)), PNG_END * (path.suffix == ".png")
    plain = data[: -tail - added] + data[len(data) - tail :]
    return owner if marked(plain, path.suffix, owner) == data else None


def old_text_owner(path: Path) -> Owner | None:
    text = path.read_text("utf-8", "replace")
    if OLD_COMPARISON.search(text):
        return COMPARISON
    if not (found := OLD_REPORT.search(text)):
        return None
    sealed = found["bundle"][:16] if OLD_SEALED.search(text) else ""
    return Owner(study_name(found["protocol"], found["fingerprint"]), sealed)


def old_plot_owner(path: Path, stem: str) -> Owner | None:
    """The page holds its plots whole. Where it was not kept, the Markdown names them."""
    traces = {".html": base64.b64encode(path.read_bytes()), ".md": path.name.encode()}
    for suffix, trace in traces.items():
        if (text := path.with_name(stem + suffix)).is_file():
            whole = b"base64," + trace + b'"' if suffix == ".html" else b"](" + trace + b")"
            return old_text_owner(text) if whole in text.read_bytes() else None
    return None
