"""A folder in the published layout -> summaries and plots. It needs no model."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from qwen_lesion.companions.patching import carriers, files, plots, texts
from qwen_lesion.companions.patching.settings import DTYPES, Settings
from qwen_lesion.companions.patching.summary import Samples
from qwen_lesion.prereg import Refusal
from qwen_lesion.report import document as doc
from qwen_lesion.report import markdown, style
from qwen_lesion.runner import console, journal

Drop = Collection[tuple[str, int, int]]  # (size, doc, T)
PATTERNS = {
    "": r"metrics_(?!robust_|noise_)(.+)\.npz",
    "_robust": r"metrics_robust_(.+)\.npz",
    "_noise": r"metrics_noise_(.+)\.npz",
    "_steer": r"steer/steer_(.+)\.npz",
}


def magnitude(size: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([BM])", size)
    return float(found[1]) * {"B": 1e9, "M": 1e6}[found[2]] if found else 0


def read(folder: Path, name: str, size: str) -> Samples:
    """The published files give no text for their tokens, which are then named by id."""
    path = folder / f"tokens_{size}.json"
    words = journal.load(path)["words"] if path.exists() else {}
    return Samples(size, files.load(folder / name), {int(i): word for i, word in words.items()})


def load(folder: Path, drop: Drop) -> dict[str, list[Samples]]:
    """By kind of run, from the smallest model up."""
    names = sorted(
        p.relative_to(folder).as_posix() for p in [*folder.glob("*"), *folder.glob("steer/*")]
    )
    runs = {}
    for kind, pattern in PATTERNS.items():
        found = [match for name in names if (match := re.fullmatch(pattern, name))]
        found.sort(key=lambda match: magnitude(match[1]))
        runs[kind] = [read(folder, match[0], match[1]) for match in found]
    if not any(runs.values()):
        raise Refusal(f"{folder} holds no metrics_*.npz and no steer/steer_*.npz")
    if unknown := set(drop) - {name for run in runs.values() for s in run for name in s.names}:
        raise Refusal(f"there is no sample {':'.join(map(str, min(unknown)))} to drop")
    runs = {kind: [s.without(drop) for s in run] for kind, run in runs.items()}
    return runs | {"": [replace(s, dimensions=carriers.dimensions(folder, s)) for s in runs[""]]}


def min_count(folder: Path, size: str) -> int:
    """A folder without settings is the published one."""
    path = folder / f"settings_{size}.json"
    return int(journal.load(path)["means"]["min_count"]) if path.exists() else Settings.min_count


def precision(folder: Path, main: Sequence[Samples]) -> Iterator[doc.Block]:
    for s in main:
        paths = [folder / f"check_means_{s.size}_{dtype}.pt" for dtype in DTYPES]
        if all(path.exists() for path in paths):
            low, high = map(files.load, paths)
            if not all(torch.equal(low[key], high[key]) for key in ("token_ids", "counts")):
                raise Refusal(f"{paths[0]} and {paths[1].name} differ in their ids or counts")
            yield from texts.precision(s, low, high, min_count(folder, s.size))


def analyse(folder: Path, out: Path, drop: Drop = ()) -> None:
    runs = load(folder, drop)
    dropped = ", ".join(":".join(map(str, name)) for name in sorted(drop))
    notice = [doc.Notice(f"These samples were dropped: {dropped}.")] * bool(drop)
    legend = doc.Paragraph(texts.LEGEND)

    def write(name: str, title: str, blocks: Sequence[doc.Block]) -> None:
        if blocks:
            page = markdown.render(doc.Document(title, [*notice, *blocks]))
            journal.write(out / name, page.encode())
            console.say(str(out / name))

    def words(kind: str, s: Samples) -> list[doc.Block]:
        if kind == "_steer":
            path = folder / "steer" / f"vectors_{s.size}.pt"
            return texts.steering(s, files.load(path) if path.exists() else None)
        return texts.noise(s) if kind == "_noise" else texts.ablations(s)

    for kind, run in filter(lambda item: item[1], runs.items()):
        title = f"Patching: the {kind[1:] or 'main'} run"
        blocks = [block for s in run for block in words(kind, s)]
        write(f"summary{kind}.md", title, [legend, *blocks])
        draw = {"_noise": plots.noise, "_steer": plots.steering}.get(kind, plots.ablations)
        with style.context():
            for s in run:
                for name, figure in draw(s).items():
                    journal.write(out / f"plots{kind}/{name}_{s.size}.png", style.png(figure))
            if draw is plots.ablations:
                journal.write(out / f"plots{kind}/cross_size.png", style.png(plots.cross_size(run)))
        console.say(f"{out / f'plots{kind}'}/")
    write("precision_check.md", "Patching: the precision check", list(precision(folder, runs[""])))
    if runs[""] or runs["_robust"]:
        numbers = texts.key_numbers(runs[""], runs["_robust"])
        write("key_numbers.md", "Patching: key numbers", [legend, *numbers])
    for warning in (text for s in runs[""] or runs["_robust"] for text in texts.warnings(s)):
        console.say(warning)
