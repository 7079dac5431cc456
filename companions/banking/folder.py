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

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> Any:
        """An object from .json, and a list of rows from .jsonl or .jsonl.gz."""
        data = (self.path / name).read_bytes()
        try:
            if name.endswith(".json"):
                return json.loads(data)
            data = gzip.decompress(data) if name.endswith(".gz") else data
            return [json.loads(line) for line in data.splitlines() if line.strip()]
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error):
            raise Refusal(f"{self.path / name} is damaged: restore it, or delete it") from None

    def write(self, name: str, content: Any) -> None:
        rows = content if isinstance(content, Sequence) else [content]
        indent = 1 if name.endswith(".json") else None
        data = "".join(json.dumps(r, indent=indent, allow_nan=False) + "\n" for r in rows).encode()
        journal.write(
            self.path / name, gzip.compress(data, mtime=0) if name.endswith(".gz") else data
        )
