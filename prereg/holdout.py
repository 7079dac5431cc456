"""What is measured on held-out items (S31, S50). A rehearsal measures the same on public ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qwen_lesion.fixtures import Item
from qwen_lesion.prereg import items, prompts
from qwen_lesion.prereg.protocol import Protocol
from qwen_lesion.prereg.rows import LesionSpec, Mode, Row
from qwen_lesion.prereg.sample import Evidence, Member, sample
from qwen_lesion.prereg.source import Request
from qwen_lesion.prereg.study import Study


class Condition(NamedTuple):
    name: str
    role: str
    cut: LesionSpec | None = None
    mode: Mode = "cut"

    def undone(self, mode: Mode) -> "Condition":
        return Condition(f"{self.name}, {mode}", mode, self.cut, mode)


class Sheet(NamedTuple):
    """One kind of question under one condition, perhaps `after` a lesion's history."""

    who: Condition
    ask: str
    after: Condition | None
    items: Sequence[Item]
    request: Request


HEALTHY = Condition("healthy", "healthy")
UNDONE: tuple[Mode, ...] = ("sham", "repaired")


def drawn(study: Study, secret: str | None) -> items.Partition:
    """S3, S8: the secret draws the items from what dev has not used. A rehearsal has no secret."""
    if secret is None:
        return study.public.rehearsal
    allocation = study.results["pilot"]["allocation"]
    return items.draw(study.plan, allocation, "holdout", secret, study.public.hashes)


def undone_items(protocol: Protocol, part: items.Partition) -> list[Item]:
    """S31: those that also get the sham and the repaired conditions."""
    sizes, most = protocol["items"], min(Counter(item.task for item in part.items).values())
    return part.subset(min(sizes["sham_and_repaired"] or most, most), sizes["dev_seed"]).items


def lesions(study: Study) -> list[Condition]:
    return [Condition(f"lesion {k}", "targeted", cut) for k, cut in enumerate(study.lesions, 1)]


@dataclass
class Holdout:
    study: Study
    part: items.Partition
    fill: Callable[[Sheet], list[Row]]  # a model in a run, and the revealed rows in a check
    sheets: list[tuple[Sheet, list[Row]]] = field(default_factory=list)  # so far

    def rows(
        self, who: Condition, ask: str, among: list[Item], after: Condition | None = None
    ) -> list[Row]:
        """A sheet is filled when it is first asked for. Later, some of its items may be."""
        for sheet, rows in self.sheets:
            if sheet[:3] == (who, ask, after):
                by_id = {item.id: row for item, row in zip(sheet.items, rows, strict=True)}
                return [by_id[item.id] for item in among]
        source, number = self.study.source, self.study.format
        shown = prompts.history_items(self.study.protocol, self.part.support)
        history = source.history(shown, self.rows(after, "history_answer", shown)) if after else ""
        if ask.endswith("answer"):
            request = source.answering(among, who.cut, who.mode)
        else:
            request = source.rating(among, number, who.cut, who.mode, history, ask == "expert")
        sheet = Sheet(who, ask, after, among, request)
        self.sheets.append((sheet, self.fill(sheet)))
        return self.sheets[-1][1]

    def both(self, who: Condition, among: list[Item], ask: str = "confidence") -> Member:
        return self.rows(who, "answer", among), self.rows(who, ask, among)

    def watching(self, reader: Condition, lesion: Condition, among: list[Item]) -> Member:
        """S29: a lesion's answers, and a reader's confidence after that lesion's history."""
        return self.rows(lesion, "answer", among), self.rows(reader, "after_history", among, lesion)

    def family(self, members: list[Condition], others: dict[str, list[Member]]) -> Evidence:
        """S31: each lesion's answers, the four readouts that predict them, and its undoing."""
        source, protocol, every = self.study.source, self.study.protocol, self.part.items
        healthy, target = self.both(HEALTHY, every), self.part.of(protocol["target"])
        main: dict[str, list[Member]] = {
            "healthy": [healthy],
            "targeted": [self.both(who, every) for who in members],
            "answer_only": [(self.rows(who, "answer", every), healthy[1]) for who in members],
            "observer": [self.watching(HEALTHY, who, every) for who in members],
            "history_matched": [self.watching(who, who, every) for who in members],
        }
        few = undone_items(protocol, self.part)
        repair = {"healthy": [self.both(HEALTHY, few)]}
        for mode in UNDONE:  # these are measured, and never copied from healthy
            repair[mode] = [self.both(who.undone(mode), few) for who in members]
            repair[f"history_{mode}"] = [self.watching(m.undone(mode), m, few) for m in members]
        expert = None
        if self.study.results["observer"]["expert"]["readable"]:
            before, *after = (self.both(who, target, "expert") for who in [HEALTHY, *members])
            expert = sample(source, target, {"healthy": [before], "targeted": after})
        return Evidence(sample(source, every, main | others), expert, sample(source, few, repair))

    def measure(self) -> tuple[Evidence, Evidence | None]:
        """The primary lesions' evidence, and the second family's, which is never mixed with it."""
        study, observer = self.study, self.study.results["observer"]
        controls, matched = dict[str, list[Member]](), dict[str, list[bool]]()
        for own in study.source.store.progress("controls", study.results["controls"]["controls"]):
            cut = LesionSpec.parse(own["cut"])
            who = Condition(f"random {cut.family} {own['seed']}", "random", cut)
            controls.setdefault(f"random_{cut.family}", []).append(self.both(who, self.part.items))
            matched.setdefault(f"random_{cut.family}", []).append(own["matched"])
        primary = replace(self.family(lesions(study), controls), observer_valid=observer["valid"])
        primary.sample.matched.update({name: np.array(own) for name, own in matched.items()})
        if not study.second:
            return primary, None
        [cut] = study.second
        used = {c for own in study.lesions if own.family == cut.family for c in own.components}
        overlap = len(used.intersection(cut.components)) / len(cut.components)
        second = self.family([Condition("second family", "second_family", cut)], {})
        valid = observer["second_family_valid"]
        return primary, replace(second, observer_valid=valid, overlap=overlap)
