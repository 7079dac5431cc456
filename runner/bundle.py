"""The archive that a verifier scores (S39): making one, and checking one with no model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from qwen_lesion.prereg import FORMAT, HASHED, ROOT, Record, Refusal, check, protocol, results
from qwen_lesion.prereg.plan import Plan, stored_paths
from qwen_lesion.prereg.source import RowSource, RowStore
from qwen_lesion.prereg.stored import canonical, digest, parse, pretty, sha256
from qwen_lesion.prereg.study import Study
from qwen_lesion.runner import archive

PARTS = ("protocol", "seal", "phases", "devices", "dev_hashes", "rows")  # each is study/PART.json
DEVICE = ("device", "packages", "bits")  # what is recorded of the one that measured a phase
MEANS = "study/means.safetensors"
SUFFIXES = (".py", ".toml", ".txt", ".md")  # not caches, or an editor's copies
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def audited() -> dict[str, bytes]:
    """This copy's hashed files, by path."""
    paths = sorted(path for name in HASHED for path in [ROOT / name, *(ROOT / name).rglob("*")])
    names = [path.relative_to(ROOT).as_posix() for path in paths if path.suffix in SUFFIXES]
    return {name: (ROOT / name).read_bytes() for name in names if "/." not in name}


def own_code() -> dict[str, str]:
    return archive.hashes(audited())


def build(study: Study, means: bytes | None, seal: Record) -> bytes:
    """The same code, protocol, measurements and seal give the same bytes."""
    rows = {  # the states have served the probe, and would be most of the archive
        name: {key: {k: v for k, v in row.items() if k != "state"} for key, row in found.items()}
        for name, found in study.source.store.rows.items()
    }
    parts = {"protocol": study.protocol, "seal": seal, "phases": study.results}
    parts["devices"] = study.devices
    parts["dev_hashes"] = {"problems": sorted(study.public.hashes)}
    files = {f"study/{n}.json": pretty({"format": FORMAT, n: part}) for n, part in parts.items()}
    files["study/rows.json"] = canonical({"format": FORMAT, "rows": rows})
    files |= {f"study/{path}": data for path, data in study.plan.files.items()}
    return archive.pack(audited() | files | ({MEANS: means} if means else {}))


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Whatever a stranger's file makes the rules trip over is that file's fault."""
    try:
        yield
    except MALFORMED as error:
        raise Refusal(f"{what} is malformed ({type(error).__name__}: {error!s:.200})") from None


@dataclass(frozen=True)
class Bundle:
    sha256: str
    files: dict[str, bytes]

    def part(self, name: str) -> Any:
        return parse(self.files[f"study/{name}.json"])[name]

    @cached_property
    def code(self) -> dict[str, str]:
        return archive.hashes({n: d for n, d in self.files.items() if not n.startswith("study/")})

    @cached_property
    def study(self) -> Study:
        """With the dev rows, and no model."""
        rules, devices = self.part("protocol"), self.part("devices")
        files = {path: self.files[f"study/{path}"] for path in stored_paths(rules).values()}
        source = RowSource(Plan(rules, files), RowStore(self.part("rows")))
        return Study(source, self.part("phases"), devices).during("register")

    @cached_property
    def restated(self) -> Record:
        return results.restate(self.study, self.part("seal"), self.code, self.sha256)

    def science(self) -> str:
        """A hash of all but the code and its corrections, which no correction may change."""
        kept = {n: data for n, data in self.files.items() if not n.endswith((".py", "/seal.json"))}
        return digest([archive.hashes(kept), self.part("seal")["commitment"]])

    def claims(self) -> Iterator[tuple[str, bool]]:
        """What it says in two places, and whether the two agree."""
        study, corrections = self.study, self.part("seal")["corrections"]
        record = study.results["register"]
        members = {f"study/{name}" for name in [*(f"{p}.json" for p in PARTS), *study.plan.files]}
        members |= {MEANS} if study.complete else set()
        yield "list of members", self.files.keys() == self.code.keys() | members
        yield "protocol", protocol.resolve(study.protocol) == study.protocol
        yield "protocol hash", record["protocol_sha256"] == digest(study.protocol)
        yield "recorded model", study.protocol["model"].items() <= record["model"].items()
        yield "recorded code", record["code_sha256"] == digest(record["code"])
        yield "code hash", [record, *corrections][-1]["code_sha256"] == digest(self.code)
        yield "count of corrections", not overdrawn(corrections, study.protocol)
        names = [decide.__name__ for decide in check.DECISIONS]
        made = names[: len(study.results.keys() & names)]
        others = ["register"] + ["rank"] * ("l1" in made) + ["probe"] * study.complete
        yield "order of phases", study.results.keys() == {*made, *others}
        named = {phase for phase, own in study.devices.items() if own.keys() == set(DEVICE)}
        yield "record of devices", named == study.results.keys() == study.devices.keys()
        yield "record of phases", all("summary" in own for own in study.results.values())
        yield "end", study.complete or study.results[made[-1]].get("status") == "failed"
        splits = study.results["rank"]["splits"] if "rank" in others else []
        yield "ranking", all(ranked(own) for split in splits for own in split.values())
        yield "dev hashes", self.part("dev_hashes")["problems"] == sorted(study.public.hashes)


def ranked(ranking: Record) -> bool:
    """S20: best first, each once, and all eligible."""
    scores, target = ranking["scores"], ranking["target"]
    whole = len(set(ranking["components"])) == len(scores) == len(target)
    return whole and scores == sorted(scores, reverse=True) and all(x > 0 for x in scores + target)


def overdrawn(corrections: list[Record], rules: Record) -> list[str]:
    """S25: the phases that have been charged with more corrections than they allow."""
    counts = Counter(phase for made in corrections for phase in {made["phase"], *made["charged"]})
    return sorted(phase for phase in counts if counts[phase] > rules["corrections"]["per_phase"])


def checked(data: bytes, path: Path, *, whole: bool) -> Bundle:
    """A bundle whose rows bear out its decisions. `path` only names it in messages.

    Its rules must be this copy's, and to measure it the `whole` of the hashed code must be.
    """
    found = Bundle(sha256(data), archive.unpack(data, path))
    if "study/seal.json" not in found.files:
        raise Refusal(f"{path} is an archive of this project, but no bundle: give the bundle.tar")
    theirs, ours = (code if whole else results.rules(code) for code in (found.code, own_code()))
    if changed := archive.differing(theirs, ours):
        listed, advice = archive.listing(changed), archive.own_verifier(path)
        raise Refusal(f"the bundle differs from this copy in {listed}. {advice}")
    with blaming("the bundle's evidence"):
        for claim, holds in found.claims():
            if not holds:
                raise Refusal(f"the bundle's {claim} does not agree with the rest of it")
        check.decisions(found.study)
        canonical(found.restated)  # it is worked out here, where a fault is the bundle's
    return found
