"""The archive that a verifier scores (S39): code, protocol, data, lesions and numeric evidence.

It is read into memory and compared. Nothing in it is ever unpacked, imported or unpickled.
"""

import hashlib
import io
import json
import shlex
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from qwen_lesion import lesion
from qwen_lesion.prereg import FORMAT, Json, Refusal
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design.protocol import ROOT, canonical, digest
from qwen_lesion.prereg.measure.ranking import dump_tensors, load_tensors
from qwen_lesion.prereg.measure.source import RowSource
from qwen_lesion.runner.journal import RowStore, pretty

MAX_BYTES = 512 << 20
MAX_MEMBERS = 1000
INSTRUMENTS = ("qwen3.py", "fixtures.py", "readout.py", "lesion.py", "stats.py")
AUDITED = (
    *INSTRUMENTS,
    "run.py",
    "verify.py",
    "qwen_lesion.py",
    "models/*.py",
    "runner/*.py",
    "prereg/**/*.py",
    "prereg/*.toml",
    "data/*.*",
)
MANIFEST = "manifest.json"


def audited() -> dict[str, bytes]:
    """This copy's audited surface, by path."""
    paths = sorted(p for pattern in AUDITED for p in ROOT.glob(pattern) if p.name[0] != ".")
    return {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths}


def hashes(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def differing(first: Json, second: Json) -> list[str]:
    return sorted(name for name in first | second if first.get(name) != second.get(name))


@dataclass(frozen=True)
class Bundle:
    sha256: str
    files: dict[str, bytes]

    def json(self, name: str) -> Json:
        found: Json = json.loads(self.files[f"study/{name}.json"])[name]
        return found

    @property
    def code(self) -> dict[str, str]:
        return hashes({n: data for n, data in self.files.items() if not n.startswith("study/")})

    def study(self) -> Study:
        """With the dev rows, and no engine."""
        store = RowStore()
        store.rows = self.json("rows")
        return Study(RowSource(self.json("protocol"), store), self.json("phases"))

    def means(self, study: Study) -> Tensor:
        """The table of means, with NaN wherever no frozen lesion reads it."""
        stored, c = load_tensors(self.files["study/means.safetensors"], "the bundle"), study.config
        shape = (len(study.protocol["splits"]["seeds"]) + 1, c.layers, lesion.width(c))
        return torch.full(shape, torch.nan).put_(stored["index"], stored["value"])

    def science(self) -> str:
        """A hash of all but the code and its corrections, which no correction may change."""
        kept = {n: data for n, data in self.files.items() if not n.endswith((".py", "/seal.json"))}
        return digest([hashes(kept), self.json("seal")["commitment"]])


def build(study: Study, means: Tensor | None, seal: Json, code: dict[str, bytes]) -> bytes:
    """The same code, protocol, measurements and seal give the same bytes."""
    rows = {  # the states have served the probe, and would be most of the archive
        name: {key: {k: v for k, v in row.items() if k != "state"} for key, row in found.items()}
        for name, found in study.lab.store.rows.items()
    }
    parts = {"protocol": study.protocol, "seal": seal, "phases": study.results}
    parts["dev_hashes"] = {"problems": sorted(study.public.hashes)}
    files = {f"study/{n}.json": pretty({"format": FORMAT, n: part}) for n, part in parts.items()}
    files["study/rows.json"] = canonical({"format": FORMAT, "rows": rows})
    if means is not None:  # S19: only those that a frozen lesion needs
        places = torch.arange(means.numel()).view(means.shape)
        needed = [
            lesion.coordinates(study.config, places[cut.means], cut.family)[list(cut.components)]
            for cut in study.lesions + study.second + study.controls
        ]
        index = torch.cat([part.flatten() for part in needed]).unique()
        files["study/means.safetensors"] = dump_tensors(
            {"index": index, "value": means.take(index)}
        )
    return pack(code | files)


def pack(files: dict[str, bytes]) -> bytes:
    """A tar with a manifest first, and no time, owner or order but that of the names."""
    manifest = pretty({"format": FORMAT, "files": hashes(files)})
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in [(MANIFEST, manifest), *sorted(files.items())]:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return out.getvalue()


def read(path: Path) -> Bundle:
    """Refuse anything but the very bytes that `pack` gives for the files in the manifest."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path} is not a file of at most {MAX_BYTES >> 20} MiB: give a bundle.tar")
    data, files = path.read_bytes(), dict[str, bytes]()
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if member.type != tarfile.REGTYPE or name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"{member.name!r} is not a plain file inside the folder")
                if member.name in files or len(files) == MAX_MEMBERS:
                    raise ValueError(f"{member.name!r} is repeated, or one member too many")
                files[member.name] = data[member.offset_data : member.offset_data + member.size]
        manifest = json.loads(files.pop(MANIFEST))
        if manifest["format"] != FORMAT:
            raise Refusal(f"{path} has format {manifest['format']!r}. {own_verifier(path)}")
        if changed := differing(manifest["files"], hashes(files)):
            raise ValueError(f"these do not match its manifest: {changed}")
        if pack(files) != data:
            raise ValueError("its headers or padding were changed")
    except (tarfile.TarError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Refusal(f"{path} is not an intact bundle ({cause}): get a new copy") from None
    return Bundle(hashlib.sha256(data).hexdigest(), files)


def own_verifier(path: Path) -> str:
    unpack = f"mkdir unpacked && tar -xf {shlex.quote(str(path))} -C unpacked"
    return (
        f"To verify a bundle of another version, unpack it ({unpack}), read its code, and run its "
        "own unpacked/verify.py"
    )
