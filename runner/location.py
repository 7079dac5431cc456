"""Where a model is: from the name that was typed to the one that a protocol records, and back."""

import re
from dataclasses import dataclass
from pathlib import Path

from qwen_lesion import qwen3
from qwen_lesion.prereg import ROOT, Refusal
from qwen_lesion.prereg.design.schema import Model
from qwen_lesion.runner import console

LOCAL = "(local folder)"  # a protocol's name for a model outside the project: bundles hold no path


@dataclass(frozen=True)
class Location:
    source: Path | str  # a folder, or a hub id
    revision: str = ""

    @property
    def id(self) -> str:
        """As a protocol records it."""
        if isinstance(self.source, str):
            return self.source
        inside = self.source.is_relative_to(ROOT)
        return self.source.relative_to(ROOT).as_posix() if inside else LOCAL

    def folder(self, *, weights: bool) -> Path:
        """Downloaded, if need be."""
        return qwen3.locate(self.source, self.revision or None, weights=weights)

    def pinned(self) -> "Location":
        if isinstance(self.source, Path) or re.fullmatch("[0-9a-f]{40}", self.revision):
            return self
        return Location(self.source, self.folder(weights=False).name)


def find(name: str, model: Model, beside: Path = Path()) -> Location:
    """A folder `beside` a protocol or where one stands, a shipped model, or a hub id.

    It keeps the revision of `model`, if it is that model.
    """
    is_path = name.startswith((".", "/", "~"))
    places = [beside / console.path(name), console.path(name)]
    if not is_path and (ROOT / name / "config.json").exists():
        places.append(ROOT / name)
    if folder := next(filter(Path.is_dir, places), None):
        return Location(folder.resolve())
    if is_path:
        raise Refusal(f"there is no model folder {places[0]}")
    return Location(name, model["revision"] if name == model["id"] else "")


def recorded(model: Model, copy: str | None) -> Location:
    """The model of a study that has begun, or a `copy` of it. Only a hub id has a revision."""
    if copy:
        return find(copy, model)
    if model["revision"]:
        return Location(model["id"], model["revision"])
    if not (ROOT / model["id"]).is_dir():
        raise Refusal(
            f"the model, {model['id']}, is a folder that is not here: name a copy with --model"
        )
    return Location(ROOT / model["id"])
