"""Makes this folder the package `qwen_lesion` in a checkout or an unpacked bundle.

Installed, the same files lie in a folder of that name, and this module is never imported.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]
