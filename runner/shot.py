"""Which bundle a secret may score. It scores one, once (S38, S40)."""

from qwen_lesion.prereg import Record, Refusal
from qwen_lesion.prereg.stored import sha256
from qwen_lesion.runner.bundle import Bundle


def commitment(secret: str) -> str:
    return sha256(secret.encode())


def require_sealable(frozen: Bundle, secret: str) -> None:
    if frozen.study.failed:
        raise Refusal("a gate failed in this study, so it can be checked but never scored")
    if (promised := frozen.part("seal")["commitment"]) is None:
        raise Refusal(
            "the bundle has no commitment, so it can only be rehearsed. The researcher freezes it "
            f"again with --commitment {commitment(secret)}"
        )
    if promised != commitment(secret):
        raise Refusal(f"the bundle is committed to another secret than {commitment(secret)}")


def admit(spent: Record | None, frozen: Bundle, released: bool) -> Record:
    """The secret's record, with this bundle as the last of its `bundles`, if it may be.

    It may be if the secret is unused or its own. Until a result is `released` it may also take over
    from a bundle that it differs from only by further recorded corrections to the code.
    """
    corrections = frozen.part("seal")["corrections"]
    if spent is None:
        return {"bundles": [frozen.sha256], "science": frozen.science(), "corrections": corrections}
    if (holder := spent["bundles"][-1]) == frozen.sha256:
        return spent
    earlier = spent["corrections"]
    corrected_further = len(corrections) > len(earlier) and corrections[: len(earlier)] == earlier
    if corrected_further and spent["science"] == frozen.science() and not released:
        return spent | {"bundles": [*spent["bundles"], frozen.sha256], "corrections": corrections}
    raise Refusal(f"this secret was used to score bundle {holder}, and will not score another")


def spend(shot: Record, bits: str, replay: Record) -> Record:
    """From here on the held-out items exist. The record lists each device that has seen them."""
    return shot | {"devices": shot.get("devices", {}) | {bits: {shot["bundles"][-1]: replay}}}


def rehearsed(shot: Record, bits: str) -> Record | None:
    """How well that device gave the dev rows, if it has passed this bundle's rehearsal before."""
    found: Record | None = shot.get("devices", {}).get(bits, {}).get(shot["bundles"][-1])
    return found


def require_same_device(result: Record, bits: str) -> None:
    """Once a result is out, only its own device's rows can be revealed."""
    if result["audit"]["bits"] != bits:
        raise Refusal("this device gives other numbers than the one that gave the result")
