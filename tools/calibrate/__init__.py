"""The statistics, measured on simulated studies whose truth is known (docs/validation.md)."""

from typing import Any

Json = dict[str, Any]
