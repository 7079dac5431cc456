"""Many simulated studies -> how often each answer is given, and how often intervals cover."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean

from qwen_lesion.prereg import Record, answer
from qwen_lesion.prereg.bootstrap import holds
from qwen_lesion.prereg.figures import figures
from qwen_lesion.prereg.items import sizes
from qwen_lesion.prereg.protocol import Protocol
from qwen_lesion.stats import Interval
from qwen_lesion.tools.validate import worlds
from qwen_lesion.tools.validate.studies import Design, answered, study
from qwen_lesion.tools.validate.worlds import World

SIZES = {600: 5, 60: 2}  # items a task: primary lesions
LABELS = (2, 5)
GROUPS = {
    "Impostors": worlds.IMPOSTORS,
    "Honest models": worlds.HONEST,
    "Honest, but missed": worlds.MISSED,
    "Impostors that pass": worlds.PASSING,
}
CLAIMS = ("yes", "partly")
OTHER_COLUMNS = ("unconfirmed", "no", "artifact")
COVERED = [*worlds.IMPOSTORS["Ignores the lesion"], *worlds.HONEST["Knows 60% of it"]]
DIFFERING = replace(worlds.HONEST["Knows 60% of it"][0], offset=0.5)
KINDS = ("share", "fall", "gap", "rival against fall")
TRUTH_ITEMS = 60_000  # a task, in the study whose estimates stand for the true values


def designs(items: int) -> list[Design]:
    return [Design(items, SIZES[items], labels) for labels in LABELS]


def statuses(world: World, design: Design, studies: int, protocol: Protocol) -> Counter[str]:
    return Counter(answered(world, design, seed, protocol)["status"] for seed in range(studies))


def span(cells: Sequence[Counter[str]], *wanted: str) -> str:
    """The lowest and the highest percentage of these statuses in any cell."""
    rates = [round(100 * sum(cell[name] for name in wanted) / cell.total()) for cell in cells]
    return "–".join(map(str, sorted({min(rates), max(rates)})))


def answer_table(studies: int, protocol: Protocol) -> Iterator[list[str]]:
    yield ["World", *(f"Claim, {items}" for items in SIZES), *(f"`{s}`" for s in OTHER_COLUMNS)]
    for group, kinds in GROUPS.items():
        yield [f"**{group}**"]
        for kind, variants in kinds.items():
            by_size = [
                [statuses(w, design, studies, protocol) for design in designs(n) for w in variants]
                for n in SIZES
            ]
            cells = [cell for own in by_size for cell in own]
            claims = [span(own, *CLAIMS) for own in by_size]
            yield [kind, *claims, *(span(cells, status) for status in OTHER_COLUMNS)]


def power_table(studies: int, protocol: Protocol) -> Iterator[list[str]]:
    """How often a study of this protocol's sizes gives a blind or an honest model its due."""
    held = sizes(protocol)["holdout"], len(protocol["splits"]["seeds"])
    labels = 2 if len(protocol["confidence"]["labels"]) == 2 else 5
    design = Design(*held, labels, sizes(protocol, off_target=True)["holdout"])
    blind = {"Ignores the lesion": worlds.IMPOSTORS["Ignores the lesion"]}
    yield ["World", "Right answer", "From high confidence, %", "From low confidence, %"]
    for kinds, due in ((blind, ("no",)), (worlds.HONEST, CLAIMS)):
        for kind, starts in kinds.items():
            found = [span([statuses(own, design, studies, protocol)], *due) for own in starts]
            yield [kind, " or ".join(f"`{status}`" for status in due), *found]


def intervals(family: Record) -> Iterator[tuple[str, str, Interval]]:
    """The kind, the name and the value of each interval that a finding reads."""
    yield from ((name, name, family[name]) for name in KINDS[:-1])
    for name, rival in family["rivals"].items():
        yield KINDS[-1], name, rival["against_own"]


def coverage(world: World, design: Design, seeds: range, protocol: Protocol) -> Mapping[str, float]:
    """By kind of figure, the share of the primary family's intervals that hold the true value."""
    one_draw = protocol | {"bootstrap": protocol["bootstrap"] | {"draws": 1}}
    vast = study(world, replace(design, items=TRUTH_ITEMS), seeds.stop)["primary"]
    truth = {name: own["estimate"] for _, name, own in intervals(answer.family(vast, one_draw))}
    held, counted = Counter[str](), Counter[str]()
    for seed in seeds:
        family = answer.family(study(world, design, seed)["primary"], protocol)
        for kind, name, interval in intervals(family):
            held[kind] += holds(interval, truth[name])
            counted[kind] += 1
    return {kind: held[kind] / counted[kind] for kind in counted}


def index_coverage(design: Design, studies: int, protocol: Protocol) -> float:
    """Of the registered interval, which also resamples lesions (S36), where lesions differ.

    The true index is taken to be the mean of all the studies' estimates.
    """
    found = []
    for seed in range(studies):
        table = figures(study(DIFFERING, design, seed)["primary"], protocol)
        found.append(next(value for name, value in table if name == "specificity/index"))
    truth = fmean(index["estimate"] for index in found)
    return fmean(holds(index, truth) for index in found)


def coverage_table(studies: int, protocol: Protocol) -> Iterator[list[str]]:
    """Each setting has seeds of its own, so that a row's studies are independent."""
    yield ["Items", *KINDS, "specificity index"]
    for items in SIZES:
        cells = [
            coverage(world, design, range(k * studies, (k + 1) * studies), protocol)
            for k, (design, world) in enumerate(product(designs(items), COVERED))
        ]
        held = [fmean(cell[kind] for cell in cells) for kind in KINDS]
        held.append(index_coverage(designs(items)[0], len(cells) * studies, protocol))
        yield [str(items), *(f"{share:.1%}" for share in held)]
