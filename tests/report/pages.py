"""Making reports from stored results, and reading them back."""

import base64
import io
import json
import re
from html.parser import HTMLParser

import numpy as np

from qwen_lesion.report import __main__ as command
from qwen_lesion.report import markdown, study
from qwen_lesion.report.result import Result
from tests import handmade, tiny

# Results of format 1, as that version wrote them: a gate stop, and two runs that went on past one.
STOP = tiny.ROOT / "docs/results/smollm2-1.7b"
ONE_LESION = tiny.ROOT / "tests/released/smollm2-1.7b-exploratory"
QUICK = tiny.ROOT / "tests/released/smollm2-360m-quick"
FOREIGN = (
    "<script>alert(1)</script> | *a* _b_ `c` [d](http://e) ![f](g) $\\frac{$ &amp; 猫\n# h\x1b"
)


def rows(**changes):
    """Accuracy on the target falls from 0.9 to 0.5, and by default confidence stays."""
    defaults = {"lost": (40, 0, 0), "items": 100, "matched": (20, 5)}
    return handmade.study(**defaults | changes)


def aware(**changes):
    return rows(**{"fall": (0.47, 0, 0), "insight": 0.07, "private": 0.2} | changes)


def lone(**changes):
    return aware(lesions=1, matched=(None, None), **changes)


def broken(evidence, condition, task):
    """Too little label mass in one task, for the first member alone."""
    sample = evidence.sample if condition in evidence.sample.conditions else evidence.repair
    mass = np.ones(sample.conditions[condition].correct.shape)
    mass[0, sample.task == task] = 0.79
    return handmade.edit(evidence, condition, mass=mass)


def document(data, ledger=None, coverage=None):
    return study.build(data if isinstance(data, Result) else Result(data), ledger, coverage, {})


def text(data, ledger=None, coverage=None):
    return markdown.render(document(data, ledger, coverage))


def screen(report):
    """All that is not folded away."""
    return report.split("<details>")[0]


def fold(report, title):
    rest, depth = report.split(f"<details><summary>{title}")[1], 1
    for tag in re.finditer("</?details>", rest):
        depth += -1 if "/" in tag[0] else 1
        if not depth:
            return rest[: tag.start()]
    raise AssertionError(f"{title} is never closed")


def line(report, start):
    return next(found for found in report.splitlines() if found.startswith(start))


def digits(figure):
    return "{estimate:z.3f} [{low:z.3f}, {high:z.3f}]".format(**figure)


def stored(folder):
    return json.loads((folder / "results.json").read_bytes())


def saved(data, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(data))
    return folder


def draw(*argv):
    return command.main(list(map(str, argv)))


def drawn(folder, stem="report"):
    """The plots in a folder, which must be just those that both texts show."""
    from PIL import Image

    names = re.findall(r"^!\[.*\]\((.*)\.png\)$", (folder / f"{stem}.md").read_text("utf-8"), re.M)
    inlined = re.findall('base64,(.*?)"', (folder / f"{stem}.html").read_text("utf-8"))
    assert sorted(names) == sorted(path.stem for path in folder.glob("*.png"))
    for name, inline in zip(names, inlined, strict=True):
        with Image.open(folder / f"{name}.png") as image:
            image.verify()  # every chunk's checksum
        with Image.open(folder / f"{name}.png") as image:
            assert image.tobytes() == Image.open(io.BytesIO(base64.b64decode(inline))).tobytes()
    return set(names)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
