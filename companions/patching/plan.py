"""All that a run will read, chosen before any weight is loaded, so a small corpus fails early."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from qwen_lesion.companions.patching import corpus
from qwen_lesion.companions.patching.corpus import Corpus, Document
from qwen_lesion.companions.patching.settings import FIRST, Settings, Topic
from qwen_lesion.prereg import Refusal
from qwen_lesion.stats import Array


@dataclass(frozen=True)
class Counted:
    """The documents behind a table of means, and the tokens that occur often enough in them."""

    documents: list[Array]
    rows: int  # of the corpus that were read for them
    token_ids: Array
    counts: Array


class Sample(NamedTuple):
    doc: int
    T: int
    token: int
    donor_doc: int
    donor_T: int


class Row(NamedTuple):
    doc: int
    T: int
    token: int
    topic: int
    on_topic: bool


class Steering(NamedTuple):
    sources: list[list[tuple[Array, Array]]]  # by topic: (a document, its usable positions)
    rows: list[Row]
    documents: dict[int, Array]  # of the rows


@dataclass(frozen=True)
class Plan:
    corpus: Corpus
    tokenizer: Tokenizer
    settings: Settings
    topics: list[Topic]
    opening: Sequence[int] = ()  # of every document: the BOS token, for a model that has one

    def require(self, found: int, needed: int, what: str, option: str) -> None:
        if found < needed:
            raise Refusal(
                f"the corpus {self.corpus.name} is too small: it has {found:,} {what}, and "
                f"{needed:,} are needed. Lower {option}, or give a larger corpus"
            )

    def documents(self, rows: range, wanted: Callable[[str], object]) -> Iterator[Document]:
        length = self.settings.length
        return corpus.documents(self.corpus, self.tokenizer, length, rows, wanted, self.opening)

    def forwards(self, stop: int, pattern: re.Pattern[str] | None = None) -> Iterator[Document]:
        return self.documents(range(stop), pattern.search if pattern else bool)

    def backwards(self, stop: int) -> Iterator[Document]:
        return self.documents(range(stop, self.corpus.size)[::-1], bool)

    def count(self, positions: int, least: int, prefix: str) -> Counted:
        """Whole documents from the start, until they hold enough positions."""
        documents, total, rows = [], 0, 0
        for document in self.forwards(self.corpus.size):
            documents.append(document.ids)
            total, rows = total + len(document.ids) - FIRST, document.row + 1
            if total >= positions:
                break
        self.require(total, positions, f"positions from token {FIRST} on", f"--{prefix}positions")
        ids, counts = np.unique(np.concatenate([d[FIRST:] for d in documents]), return_counts=True)
        what = "occurrences of its commonest token"
        self.require(int(counts.max()), least, what, f"--{prefix}min-count")
        return Counted(
            documents, rows, ids[counts >= least].astype(np.int64), counts[counts >= least]
        )

    @cached_property
    def means(self) -> Counted:
        return self.count(self.settings.positions, self.settings.min_count, "")

    @cached_property
    def check(self) -> Counted:
        return self.count(self.settings.check_positions, self.settings.check_min_count, "check-")

    @cached_property
    def tests(self) -> list[Document]:
        """From the end of the corpus, and never one of those behind the means."""
        needed = self.settings.test_documents
        found = list(islice(self.backwards(self.means.rows), needed))
        what = f"documents beyond the {len(self.means.documents):,} for the means"
        self.require(len(found), needed, what, "--test-documents or --positions")
        return found

    def usable(self, ids: Array, start: int = FIRST, *, last: bool = False) -> Array:
        """The positions from `start` on whose token has a mean. The last has no next token."""
        return start + np.flatnonzero(
            np.isin(ids[start : None if last else -1], self.means.token_ids)
        )

    def candidates(self, docs: Iterable[int]) -> dict[int, list[tuple[int, int]]]:
        """(doc, T) by token, the tokens in order of first appearance."""
        found: dict[int, list[tuple[int, int]]] = {}
        for doc in docs:
            at = self.usable(ids := self.tests[doc].ids)
            for position, token in zip(at.tolist(), ids[at].tolist(), strict=True):
                found.setdefault(token, []).append((doc, position))
        return found

    def samples(self, count: int, option: str) -> list[Sample]:
        """Each with a donor, which is the same token in another document."""
        by_token, chance = self.candidates(range(len(self.tests))), random.Random(0)
        everyone, found = [place for places in by_token.values() for place in places], []
        for doc, position in chance.sample(everyone, min(2 * count, len(everyone))):
            token = int(self.tests[doc].ids[position])
            if (donor := chance.choice(by_token[token]))[0] != doc:
                found.append(Sample(doc, position, token, *donor))
        self.require(len(found), count, "samples with a donor in another document", option)
        return found[:count]

    @cached_property
    def main(self) -> list[Sample]:
        return self.samples(self.settings.samples, "--samples")

    @cached_property
    def robust(self) -> list[Sample]:
        return self.samples(self.settings.robust_samples, "--robust-samples")

    def on_topic(self, document: Document, topic: Topic, *, last: bool) -> Array:
        """The usable positions after the first mention; none if there are too few mentions."""
        found = mentions([topic]).finditer(document.text)
        ends = [m.end() for m in islice(found, self.settings.min_mentions)]
        if len(ends) < self.settings.min_mentions or ends[-1] > document.ends[-1]:
            return np.empty(0, int)
        token = int(np.searchsorted(document.ends, ends[0]))
        return self.usable(document.ids, max(FIRST, token + 1), last=last)

    @cached_property
    def steering(self) -> Steering:
        """No document behind a vector or a mean is ever steered."""
        s, chance, sources, read = self.settings, random.Random(0), [], self.means.rows
        for topic in self.topics:
            scan = self.forwards(self.tests[-1].row, mentions([topic]))
            pairs = ((d, self.on_topic(d, topic, last=True)) for d in scan)
            first = list(islice(((d, at) for d, at in pairs if len(at)), s.topic_documents))
            what = f"documents on {topic.name} outside the test set"
            self.require(len(first), s.topic_documents, what, "--topic-documents")
            sources.append([(document.ids, at) for document, at in first])
            read = max(read, first[-1][0].row + 1)

        anything = mentions(self.topics)
        neutral = self.candidates(
            i for i, d in enumerate(self.tests) if not anything.search(d.text)
        )
        places = [(*place, token) for token, places in neutral.items() for place in places]
        self.require(len(places), s.off_topic, "positions that are on no topic", "--off-topic")
        rows = [
            Row(*place, topic, False)
            for place in chance.sample(places, s.off_topic)
            for topic in range(len(self.topics))
        ]
        documents = {row.doc: self.tests[row.doc].ids for row in rows}
        for index, topic in enumerate(self.topics):
            later = enumerate(self.backwards(read))
            triples = ((doc, d.ids, self.on_topic(d, topic, last=False)) for doc, d in later)
            last = list(islice((triple for triple in triples if len(triple[2])), s.on_topic))
            self.require(len(last), s.on_topic, f"further documents on {topic.name}", "--on-topic")
            for doc, ids, at in last:
                documents[doc], position = ids, chance.choice(at.tolist())
                rows.append(Row(doc, position, int(ids[position]), index, True))
        return Steering(sources, rows, documents)


def mentions(topics: Sequence[Topic]) -> re.Pattern[str]:
    words = "|".join(re.escape(word) for topic in topics for word in topic.mentions)
    return re.compile(rf"(?<!\w)(?:{words})(?!\w)", re.IGNORECASE)
