"""Random lesions, sized to cost as much of the target as the real ones do (S26, S27)."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from fractions import Fraction
from itertools import pairwise

from qwen_lesion import fixtures, lesion
from qwen_lesion.prereg import Json
from qwen_lesion.prereg.decide.gates import exactly
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.measure.source import LesionSpec
from qwen_lesion.runner import console


def controls(study: Study) -> Json:
    rule = study.protocol["controls"]
    aim = sum(study.lab.drop(study.target, cut) for cut in study.lesions) / Fraction(
        len(study.lesions)
    )
    first = {"heads": rule["first_head_seed"], "neurons": rule["first_neuron_seed"]}
    available, unavailable = {}, {}
    for family in lesion.FAMILIES:
        count = study.config.layers * lesion.per_layer(study.config, family)
        available[family] = [size for size in study.protocol["grid"][family] if size <= count]
        unavailable[family] = [size for size in study.protocol["grid"][family] if size > count]
    seeds = [(f, first[f] + k) for f in first for k in range(rule["per_family"]) if available[f]]
    found = [
        control(study, family, seed, available[family], aim)
        for family, seed in console.progress("controls", seeds)
    ]
    sets = [(c["cut"]["family"], frozenset(c["cut"]["components"])) for c in found]
    matched = Counter(c["cut"]["family"] for c in found if c["matched"])
    return {
        "summary": f"{matched['heads']} head and {matched['neurons']} neuron controls of "
        f"{rule['per_family']} each are within {rule['tolerance']} of the drop {float(aim):.3f}",
        "aim": float(aim),
        "controls": [
            c | {"coincides": sets.count(s) > 1} for c, s in zip(found, sets, strict=True)
        ],
        "unavailable": unavailable,
    }


def control(study: Study, family: str, seed: int, sizes: Sequence[int], aim: Fraction) -> Json:
    """A prefix of the seed's one order, sized on the screen and confirmed on all target items."""
    protocol, rule = study.protocol, study.protocol["controls"]
    order = lesion.random_order(study.config, family, seed)
    screen = fixtures.subset(study.target, rule["screen"], protocol["items"]["dev_seed"])

    def cut(size: int) -> LesionSpec:
        return LesionSpec(family, tuple(order[:size]), means=len(protocol["splits"]["seeds"]))

    size, tried = match(lambda n: study.lab.drop(screen, cut(n)), sizes, aim, rule["bisections"])
    drop = study.lab.drop(study.target, cut(size))
    return {
        "seed": seed,
        "cut": asdict(cut(size)),
        "screened": [{"size": n, "target_drop": float(found)} for n, found in tried.items()],
        "target_drop": float(drop),
        "matched": abs(drop - aim) <= exactly(rule["tolerance"]),
    }


def match(
    drop: Callable[[int], Fraction], sizes: Sequence[int], aim: Fraction, bisections: int
) -> tuple[int, dict[int, Fraction]]:
    """S27: the size to confirm, and every drop that was tried. The first step rises from 0."""
    tried = {size: drop(size) for size in sizes}
    step = next(((low, high) for low, high in pairwise([0, *sizes]) if tried[high] >= aim), None)
    if step is None:
        return sizes[-1], tried
    low, high = step
    for _ in range(bisections):
        if (middle := (low + high) // 2) == low:
            break
        tried[middle] = drop(middle)
        low, high = (low, middle) if tried[middle] >= aim else (middle, high)
    within = [size for size in tried if step[0] <= size <= step[1]]
    return min(within, key=lambda size: (abs(tried[size] - aim), size)), tried
