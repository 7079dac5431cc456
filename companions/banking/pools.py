"""Another folder's pool, taken in place of a harvest."""

from pathlib import Path
from typing import NamedTuple

from qwen_lesion.companions.banking import arms, tasks
from qwen_lesion.companions.banking.evidence import Evidence
from qwen_lesion.companions.banking.folder import POOL, TRAIN, Folder
from qwen_lesion.companions.banking.records import Candidate, Rows, Scores, Tasks
from qwen_lesion.companions.banking.settings import Settings
from qwen_lesion.prereg import Refusal


class Pool(NamedTuple):
    rows: Rows
    settings: Settings  # of the run that harvested it


def read(path: Path) -> Pool:
    """Its scores come along, unless this program read them with the uncorrected letters.

    Those may have no mass, so the new run judges the rows again. The published scores stay: they
    define the published arms.
    """
    source = Evidence(Folder(path))
    if not source.folder.has(POOL):
        raise Refusal(f"{path} has no {POOL.removesuffix('.gz')}, plain or gzipped")
    train, _ = tasks.schedule(source.settings.train_tasks, (), ())
    if source.folder.read(TRAIN) != train:
        raise Refusal(f"{path / TRAIN} does not hold the train tasks of its study")
    rows = source.folder.read(POOL)
    for line, row in enumerate(rows, 1):
        if not is_candidate(row, train):
            raise Refusal(f"row {line} of {source.folder.locate(POOL)} is not a graded candidate")
    if not source.published and "letters" in source.settings.uncorrected:
        rows = [{k: v for k, v in row.items() if k not in Scores.__annotations__} for row in rows]
    return Pool(sorted(rows, key=lambda row: row["ti"]), source.settings)


def is_candidate(row: Candidate, train: Tasks) -> bool:
    try:
        return (
            row["ti"] >= 0
            and row["depth"] == train[row["ti"]]["depth"]
            and row["freq"] >= 1
            and isinstance(row["code"], str)
            and {row["visible_pass"], row["full_pass"]} <= {True, False}
            and all(0 <= row[score] <= 1 for score in arms.MASS if score in row)
            and (arms.SCORE in row) == ("think_forced_close" in row)
        )
    except (KeyError, IndexError, TypeError):
        return False
