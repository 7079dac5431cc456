"""A run's folder, in the published layout. Every file appears whole or not at all."""

import gzip
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import Refusal
from qwen_lesion.runner import journal

TRAIN, EVAL = "data/train_tasks.jsonl", "data/eval_frozen.jsonl"
POOL, FIXED = "data/pool.jsonl.gz", "data/judge_set.jsonl.gz"
SETTINGS = "settings.json"  # the published folder has none


@dataclass(frozen=True)
class Folder:
    path: Path

    def locate(self, name: str) -> Path:
        """A run gzips its two large files. The published folder has them as they are."""
        path, plain = self.path / name, self.path / name.removesuffix(".gz")
        return plain if plain.exists() and not path.exists() else path

    def has(self, name: str) -> bool:
        return self.locate(name).exists()

    def read(self, name: str) -> Any:
        """An object from .json, and a list of rows from .jsonl or .jsonl.gz."""
        path, plain = self.locate(name), self.path / name.removesuffix(".gz")
        content = parse(path)
        if plain != path and plain.exists() and parse(plain) != content:
            raise Refusal(f"{path} and {plain.name} differ: keep only the one that you mean")
        return content

    def write(self, name: str, content: object) -> None:
        path = self.locate(name)
        rows = content if isinstance(content, Sequence) else [content]
        indent = 1 if path.suffix == ".json" else None
        data = "".join(json.dumps(r, indent=indent, allow_nan=False) + "\n" for r in rows).encode()
        journal.write(path, gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)


def parse(path: Path) -> Any:
    data = path.read_bytes()
    try:
        if path.suffix == ".json":
            return json.loads(data)
        data = gzip.decompress(data) if path.suffix == ".gz" else data
        return [json.loads(line) for line in data.splitlines() if line.strip()]
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
        raise Refusal(f"{path} is damaged: restore it, or delete it") from None
