"""A published results.json and revealed.tar: reading them, and holding them against a bundle."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qwen_lesion.prereg import Record, Refusal, check, results
from qwen_lesion.prereg.holdout import Holdout
from qwen_lesion.prereg.source import RowSource
from qwen_lesion.prereg.stored import canonical, difference, parse
from qwen_lesion.runner import archive, outline, shot
from qwen_lesion.runner.bundle import Bundle, blaming

MAX_BYTES = 64 << 20
MACHINE = {"device", "packages", "bits", "invariant", "mode", "batch_size"}  # in `execution`


def read(path: Path) -> Record:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Refusal(f"{path} is no results.json: it is larger than {MAX_BYTES >> 20} MiB")
    with blaming(f"{path} is no results.json: it"):
        result: Record = parse(data)
        canonical([result, result["provenance"]["bundle_sha256"].lower()])  # no infinity either
    return result


def evaluate(
    frozen: Bundle,
    source: RowSource,
    machine: Mapping[str, object],
    secret: str | None = None,
    bundles: list[str] | None = None,
) -> tuple[Record, bytes]:
    """A result and its revealed.tar. With no secret it is the rehearsal (S39)."""
    holders, bits = bundles or [frozen.sha256], str(machine["bits"])
    found, files = check.measure(frozen.study, replace(source, device=bits), secret, holders, bits)
    return results.build(frozen.restated, frozen.study, found, machine), archive.pack(files)


def recompute(frozen: Bundle, path: Path) -> tuple[Record, Holdout]:
    """S55: the evaluation that a revealed.tar gives, and its rows."""
    files = archive.unpack(archive.read(path), path)
    with blaming(f"{path} is no revealed.tar, or"):
        if parse(files["bundles.json"])[-1:] != [frozen.sha256] or not frozen.study.complete:
            raise Refusal("the revealed file belongs to another bundle than this one")
        if "secret" in files:
            shot.require_sealable(frozen, files["secret"].decode())
        return check.recompute(frozen.study, files)


def checked(path: Path, frozen: Bundle, recomputed: Record | None) -> Record:
    """The result at `path`, if it follows from the bundle and from any revealed rows."""
    result = read(path)
    if (named := result["provenance"]["bundle_sha256"]) != frozen.sha256:
        raise Refusal(f"{path} belongs to bundle {named!r:.66}, not to this one ({frozen.sha256})")
    with blaming(path):
        if place := misfit(result, frozen, recomputed):
            source = "the revealed rows" if recomputed else "the bundle and its own figures"
            raise Refusal(f"{path} does not follow from {source}: it differs at {place!r:.120}")
    return result


def misfit(given: Record, frozen: Bundle, recomputed: Record | None) -> str | None:
    """Where it differs from the result that the rules build."""
    study, restated, found = frozen.study, frozen.restated, recomputed or results.unevaluated()
    if study.complete and not recomputed:  # its figures are taken as given, but not its verdicts
        found = {key: given[key] for key in found}
        if place := outline.misfit(found, study):
            return place
    audit, execution = found["audit"] or {}, given["execution"]
    if "bundles" in audit:  # S40: it says that it is sealed
        *earlier, last = audit["bundles"]  # each takeover needs a correction
        sealable = restated["provenance"]["commitment"] and not study.failed
        if not sealable or last != frozen.sha256 or len(earlier) > len(restated["corrections"]):
            return "/kind"
    if not execution.keys() >= MACHINE or (audit and audit["bits"] != execution["bits"]):
        return "/execution"
    return difference(given, results.build(restated, study, found, execution))


def lines(result: Record) -> list[str]:
    """For the terminal."""
    kind = result["kind"] + (", exploratory" if result["exploratory"] else "")
    verdicts = result["hypotheses"] | {"Positive result": result["positive_result"]}
    found = []
    for name, own in verdicts.items():
        found.append(f"{name} {own['status'].replace('_', ' ')} ({kind}): {own['reason']}")
    for name, own in result["answer"]["families"].items():
        if own:
            why = f"It does not count. {own['unfit']}" if own["unfit"] else own["reason"]
            found.append(f"The {name} family is “{own['finding']}” ({kind}). {why}")
    return [*found, result["headline"]]


def secret_of(path: Path) -> bytes | None:
    """That of a revealed.tar of any format. A rehearsal's has none."""
    return archive.unpack(archive.read(path), path, any_format=True).get("secret")


def drop_rehearsal(out: Path) -> None:
    """A rehearsal's rows must not lie beside the sealed result that has replaced it."""
    with suppress(Refusal):
        if secret_of(out / "revealed.tar") is None:
            (out / "revealed.tar").unlink()
