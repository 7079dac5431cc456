"""Reading a folder's JSON, and replacing a report's files one whole file at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qwen_lesion.report import Json, Refusal, markdown, page
from qwen_lesion.report.document import Document

FORMATS = (1, 2)


def find_results(folder: Path) -> Path:
    for path in (folder / "report" / "results.json", folder / "results.json"):
        if path.is_file():
            return path
    raise Refusal(
        f"{folder} holds neither report/results.json nor results.json: name the folder of a "
        "finished run, or a verifier's --out"
    )


def read(path: Path) -> Json:
    with blaming(path):
        found: Json = json.loads(path.read_bytes())
        if found["format"] not in FORMATS:
            raise Refusal(
                f"{path} has format {found['format']!r}, and this report reads formats 1 and 2: "
                "use the version that wrote it"
            )
        return found


def read_optional(path: Path) -> Json | None:
    return read(path) if path.exists() else None


@contextmanager
def blaming(*paths: Path) -> Iterator[None]:
    """JSON of another shape fails wherever it is first used, and gets one line for it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        named = " or ".join(map(str, paths))
        raise Refusal(
            f"{named} is damaged or of another kind ({type(error).__name__}: {error}): restore it"
        ) from None


def publish(document: Document, folder: Path, stem: str, plots: Iterable[str]) -> Path:
    """Write both texts and the document's plots, and remove the other `plots`, which are stale."""
    contents = {f"{figure.name}.png": figure.png for figure in document.figures}
    contents[f"{stem}.html"] = page.render(document).encode()
    contents[f"{stem}.md"] = markdown.render(document).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in contents.items():
        write(folder / name, data)
    for name in {f"{plot}.png" for plot in plots} - contents.keys():
        (folder / name).unlink(missing_ok=True)
    return folder / f"{stem}.md"


def write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
