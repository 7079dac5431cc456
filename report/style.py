"""The look of every plot in the project. It needs matplotlib, and knows nothing of results.

with style.context():
    figure, [left, right] = style.panels(1, 2, height=3.5)
    ...
    path.write_bytes(style.png(figure))
"""

import io
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

# Okabe and Ito's palette, safe for colour-blind readers. Give each series its own marker as well.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, INK, GREY, PALE = "#56B4E9", "#CC79A7", "#1C2128", "#6E7781", "#E6EAEE"
COLOURS = (BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE)
MARKERS = ("o", "s", "^", "D", "v", "P")
DIVERGING = "RdBu_r"
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 1, "linestyle": "--", "zorder": 1}
BOUND: dict[str, Any] = GUIDE | {"linewidth": 1.4, "linestyle": ":"}
WIDTH = 9.6  # inches: at a page's full width, the labels are about as large as its text

SETTINGS = {
    "figure.dpi": 150,
    "figure.titlesize": 11,
    "figure.titleweight": "bold",
    "figure.labelsize": 10,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.constrained_layout.h_pad": 0.06,
    "font.size": 10,
    "text.parse_math": False,  # a label may hold anyone's text
    "text.color": INK,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "lines.solid_capstyle": "butt",  # an interval's bar ends where the interval does
    "grid.color": PALE,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.4,
}


@contextmanager
def context() -> Iterator[None]:
    """The style, whatever the user's own settings are. A glyph that the font lacks is a box."""
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def drawable(text: str) -> bool:
    """Whether a plot can show this text: its font has every glyph, and none runs right to left."""
    glyphs = font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap()
    return all(ord(c) in glyphs and unicodedata.bidirectional(c) not in ("R", "AL") for c in text)


def panels(
    rows: int, columns: int, height: float, width: float = WIDTH, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. The options are those of `Figure.subplots`."""
    figure = Figure(figsize=(width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def legend(figure: Figure, columns: int = 6) -> None:
    """One legend under all the panels, with each label once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)


def png(figure: Figure) -> bytes:
    """In 256 colours, which makes the file less than half the size."""
    canvas, out = FigureCanvasAgg(figure), io.BytesIO()
    pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(out, "PNG")
    return out.getvalue()
