"""What the plots share: the look of each series, intervals, labelled rows and the frame."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qwen_lesion.report import document as doc
from qwen_lesion.report import style, words
from qwen_lesion.report.result import TASKS, Result
from qwen_lesion.report.words import Estimate

Look = dict[str, Any]

TASK: dict[str, Look] = {
    task: {"color": style.COLOURS[k], "marker": style.MARKERS[k]} for k, task in enumerate(TASKS)
}
CONDITION: dict[str, Look] = {
    "healthy": {"color": style.INK, "marker": "o"},
    "targeted": {"color": style.VERMILION, "marker": "D"},
    "random_heads": {"color": style.BLUE, "marker": "s"},
    "random_neurons": {"color": style.GREEN, "marker": "^"},
}
HOLLOW: Look = {"markerfacecolor": "white"}


def label(text: str, unreliable: bool) -> str:
    return f"{text} {doc.MARK}" if unreliable else text


def interval(axes: Axes, row: float, estimate: Estimate, look: Look) -> None:
    """A point with its interval, hollow if unreliable, or the words for why there is none."""
    if (found := estimate.figure) is None:
        beside = axes.get_yaxis_transform()
        axes.text(0.5, row, estimate.absent, transform=beside, **centred())
        return
    if estimate.bounded:
        axes.plot([found["low"], found["high"]], [row, row], color=look["color"], linewidth=2.2)
    axes.plot(found["estimate"], row, linestyle="", **look, **HOLLOW if estimate.unreliable else {})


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
    model = short(result.model, 40) + " (a planted control)" * result.planted
    return f"{model}, {items}"


def short(text: str, most: int) -> str:
    text = doc.visible(text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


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
    figure.suptitle(about, x=0.005, ha="left", color=style.GREY, weight="normal", size=9.5)
    return doc.Figure(name, title, caption, style.png(figure))
