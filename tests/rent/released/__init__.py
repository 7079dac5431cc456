"""A ledger and two rental folders, as version 0.1.0 wrote them against the mock.

`stopped` failed R1 and is DONE. `half` was told to stop after its pilot. The frozen source, the
last snapshot and the report's pictures are left out.
"""

import json
import shutil
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
WRITTEN_IN = "/tmp/lesion"


def unpack(folder):
    """As if they had been written in `folder`. The result is the ids of their pods."""
    shutil.copy(HERE / "ledger.jsonl", folder)
    with tarfile.open(HERE / "runs.tar.xz") as runs:
        runs.extractall(folder / "runs", filter="data")
    for plan in folder.glob("runs/*/.rent/plan.json"):
        plan.write_text(plan.read_text().replace(WRITTEN_IN, str(folder)))
    lines = map(json.loads, (folder / "ledger.jsonl").read_text().splitlines())
    return [line["set"]["pod"] for line in lines if line["event"] == "pod"]
