"""A folder -> its report, for the terminal and as files. It needs no model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from qwen_lesion.companions.banking import figure, sandbox, sections
from qwen_lesion.companions.banking.evidence import Evidence
from qwen_lesion.companions.banking.folder import Folder
from qwen_lesion.companions.banking.records import Candidate, Grades
from qwen_lesion.prereg import Refusal
from qwen_lesion.report import document as doc
from qwen_lesion.report import markdown
from qwen_lesion.runner import console, journal

TITLE = "Can confidence replace the verifier?"


def keeps(row: Candidate, grade: Grades) -> bool:
    """The published fixed set has no visible_pass."""
    return all(row.get(key, passed) == passed for key, passed in grade.items())


def regrade(e: Evidence, sandboxed: bool) -> Iterator[doc.Block]:
    yield doc.Heading("Regrading")
    try:
        sandbox.require(sandboxed)
    except Refusal as refusal:  # the rest of the report needs no sandbox
        yield doc.Notice(f"No candidate was run: {refusal}.")
        return
    for name, given, rows in zip(("pool", "fixed set"), e.tasks, (e.harvest, e.fixed), strict=True):
        if not rows:
            continue
        grades = sandbox.grade([(given[row["ti"]], row["code"]) for row in rows], sandboxed)
        same = sum(map(keeps, rows, grades))
        yield doc.Paragraph(f"Run again, {same:,} of the {name}'s {len(rows):,} keep their labels.")


def report(path: Path, sandboxed: bool | None) -> tuple[Evidence, list[doc.Block]]:
    """With `sandboxed` of None, the stored grades are taken on trust."""
    e = Evidence(Folder(path))
    try:
        blocks = [block for section in sections.ALL for block in section(e)]
        return e, blocks + ([] if sandboxed is None else list(regrade(e, sandboxed)))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(f"the files in {path} are not in this study's layout ({error!r})") from None


def write(e: Evidence, blocks: list[doc.Block], out: Path) -> None:
    if e.evals:
        drawn = figure.summary(e)
        journal.write(out / "summary.png", drawn.png)
        first = next(i for i, block in enumerate(blocks) if isinstance(block, doc.Heading))
        blocks = [*blocks[:first], drawn, *blocks[first:]]
    Folder(out).write("runs/verdict.json", e.verdict)
    journal.write(out / "report.md", markdown.render(doc.Document(TITLE, blocks)).encode())
    console.say(f"Wrote {out / 'report.md'}")


def plain(text: doc.Text) -> str:
    return "".join(part if isinstance(part, str) else part.text for part in doc.spans(text))


def lines(blocks: Iterable[doc.Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case doc.Heading(text):
                yield from ("", text, "-" * len(text))
            case doc.Paragraph(words) | doc.Notice(words):
                yield plain(words)
            case doc.Bullets(items):
                yield from (f"- {plain(item)}" for item in items)
            case doc.Details(title, inner):
                yield from lines([doc.Heading(title), *inner])
            case doc.Table(header, rows):
                cells = [list(map(plain, row)) for row in [header, *rows]]
                widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
                yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
