"""A long pass must hold little more than what it keeps."""

import platform
import subprocess
import sys

import pytest

from tests.tiny import ROOT

PASS = """
import mmap, pathlib, torch
from qwen_lesion import runner
from qwen_lesion.companions.patching import files

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

def add(kept, job):
    large = torch.ones(500_000 + 20_000 * job)
    kept.append(large[:50_000].clone())

runner.reuse_memory()
files.SAVE_SECONDS, before = 3600, resident()
kept = files.fold(pathlib.Path("never-written.pt"), range(60), [], add)
print((resident() - before) / sum(own.nbytes for own in kept))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_the_gaps_between_kept_tensors_are_given_back():
    assert float(subprocess.check_output([sys.executable, "-c", PASS], cwd=ROOT)) < 4
