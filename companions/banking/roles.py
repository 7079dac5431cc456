"""The model as solver and as judge. One call is one batch."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from qwen_lesion.companions.banking import candidates, sampling
from qwen_lesion.companions.banking.network import Network
from qwen_lesion.companions.banking.prompts import JUDGE, SOLVER, Prompts
from qwen_lesion.companions.banking.records import Scores, Task
from qwen_lesion.companions.banking.sampling import Row
from qwen_lesion.companions.banking.settings import Settings


@dataclass(frozen=True)
class Roles:
    network: Network
    prompts: Prompts
    settings: Settings

    def solve(self, task: Task, seeds: Sequence[str | None], think: bool) -> list[str | None]:
        """Each sample's candidate, if it has one. A seed of None is greedy."""
        s, chat = self.settings, self.prompts.chat
        prompt = self.prompts.opening(SOLVER, self.prompts.question(task), think)
        rows = [Row(prompt, None if seed is None else random.Random(seed)) for seed in seeds]
        answering, sampler = rows, sampling.THINK if think else sampling.NO_THINK
        if think:
            sampling.decode(self.network, rows, sampler, s.think_budget, chat.stop)
            rows = [row if self.finished(row) else self.close(row, SOLVER) for row in rows]
            answering = [row for row in rows if not row.tokens]
        sampling.decode(self.network, answering, sampler, s.answer_limit, chat.stop)
        replies = (chat.decode([t for t in row.tokens if t not in chat.stop]) for row in rows)
        return list(map(candidates.extract, replies))

    def judge(
        self, task: Task, codes: Sequence[str], seeds: Sequence[str], think: bool
    ) -> list[Scores]:
        """Each candidate's P(True), its mass, and whether a reasoning had to be closed."""
        p, forced = self.prompts, [False] * len(codes)
        openings = (p.opening(JUDGE, p.review(task, code), think) for code in codes)
        rows = [Row(ids, random.Random(seed)) for ids, seed in zip(openings, seeds, strict=True)]
        if think:
            stop = p.chat.stop | p.closers
            sampling.decode(self.network, rows, sampling.THINK, self.settings.judge_budget, stop)
            forced = [row.tokens[-1] not in (p.closers or stop) for row in rows]
            rows = [self.close(row, JUDGE) for row in rows]
        cue, letters = p.readout(corrected="letters" not in self.settings.uncorrected)
        rows = [Row(row.prompt + cue, None) for row in rows]
        sampling.decode(self.network, rows, sampling.THINK, 0, (), watch=letters)
        found = [p_true(row.watched) for row in rows]
        if not think:
            return [{"p_true": score, "mass": mass} for score, mass in found]
        return [
            {"p_true_think": score, "mass_think": mass, "think_forced_close": closed}
            for (score, mass), closed in zip(found, forced, strict=True)
        ]

    def finished(self, row: Row) -> bool:
        return row.tokens[-1] in self.prompts.chat.stop and bool(
            self.prompts.closers & {*row.tokens}
        )

    def close(self, row: Row, system: str) -> Row:
        """A fresh row that has read the reasoning. Its random stream goes on."""
        ends = self.prompts.chat.stop | self.prompts.closers
        reasoning = takewhile(lambda token: token not in ends, row.tokens)
        return Row([*row.prompt, *reasoning, *self.prompts.closing(system)], row.chance)


def p_true(letters: Sequence[float]) -> tuple[float, float]:
    """From the log-probabilities of A and B: the share of A, and the mass of both."""
    share = torch.tensor(letters, dtype=torch.float64).softmax(0)[0].item()
    return round(share, 6), round(sum(map(math.exp, letters)), 6)
