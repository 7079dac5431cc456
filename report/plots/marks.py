"""What the plots share: the look of each series, intervals, labelled rows and the frame."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qwen_lesion.report import document as doc
from qwen_lesion.report import style, words
from qwen_lesion.report.result import Result
from qwen_lesion.report.words import Estimate
from qwen_lesion.runner import printable

Look = dict[str, Any]

ACROSS = 3  # panels in a row, one for each task
CONDITION: dict[str, Look] = {
    "healthy": {"color": style.INK, "marker": "o"},
    "targeted": {"color": style.VERMILION, "marker": "D"},
    "random_heads": {"color": style.BLUE, "marker": "s"},
    "random_neurons": {"color": style.GREEN, "marker": "^"},
}
HOLLOW: Look = {"markerfacecolor": "white"}


def series(k: int) -> Look:
    """No two of the first 36 look alike."""
    laps, place = divmod(k, len(style.COLOURS))
    marker = style.MARKERS[(place + laps) % len(style.MARKERS)]
    return {"color": style.COLOURS[place], "marker": marker}


def grid(count: int, across: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    """So many panels, row by row. The height is that of one row."""
    columns = min(count, across)
    lines = -(-count // columns)
    figure, panels = style.panels(lines, columns, 0.8 + lines * height, **options)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def interval(axes: Axes, row: float, estimate: Estimate, look: Look) -> None:
    """A point with its interval, hollow if unreliable, or the words for why there is none."""
    if (found := estimate.figure) is None:
        beside = axes.get_yaxis_transform()
        axes.text(0.5, row, estimate.absent, transform=beside, **centred())
        return
    if estimate.bounded:
        axes.plot(ends(estimate), [row, row], color=look["color"], linewidth=2.2)
    axes.plot(found["estimate"], row, linestyle="", **look, **HOLLOW if estimate.unreliable else {})


def ends(estimate: Estimate) -> list[float]:
    bounds = [estimate.figure["low"], estimate.figure["high"]] if estimate.figure else []
    return [bound for bound in bounds if bound is not None]


def centred() -> Look:
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    return {"ha": "center", "va": "center", "color": style.GREY, "style": "italic", "bbox": box}


def say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, **centred())


def rows(axes: Axes, names: Sequence[str]) -> None:
    """Name the rows 0, 1, … from the top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def source(result: Result, items: str) -> str:
    """A plot may be copied out of its report, so it says itself what it shows."""
    [model] = names([result.model], "model", 40)
    return f"{model}{' (a planted control)' * result.planted}, {items}"


def names(texts: Iterable[str], noun: str, most: int = 24) -> list[str]:
    """Anyone's names, shortened. One that could not be read or told apart gets its number."""
    shown = [short(printable(text), most) for text in texts]
    return [
        text if style.drawable(text) and shown.count(text) == 1 else f"{noun} {k}"
        for k, text in enumerate(shown, 1)
    ]


def short(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def labels(axes: Axes) -> list[str]:
    written = [text.get_text() for text in (*axes.texts, *axes.get_yticklabels())]
    return [
        *written,
        axes.get_title("left"),
        axes.get_xlabel(),
        *axes.get_legend_handles_labels()[1],
    ]


def finish(figure: Figure, name: str, title: str, caption: str, about: str) -> doc.Figure:
    """Head the figure with what it is about, and explain the mark if any label carries one."""
    if any(doc.MARK in text for axes in figure.axes for text in labels(axes)):
        about += f"\n{doc.MARK} {words.UNRELIABLE}"
    letters = int(14.5 * figure.get_figwidth())  # that fit in a line
    about = "\n".join(textwrap.fill(line, letters) for line in about.splitlines())
    figure.suptitle(about, x=0.005, ha="left", color=style.GREY, weight="normal", size=9)
    return doc.Figure(name, title, caption, style.png(figure))
