"""The verifier's home: the secret seed, who may touch it, and the one shot (S38, S40)."""

import hashlib
import os
import secrets
import stat
import sys
from pathlib import Path

import torch

from qwen_lesion.prereg import Json, Refusal
from qwen_lesion.prereg.decide.study import Study
from qwen_lesion.prereg.design.protocol import ROOT
from qwen_lesion.prereg.seal.bundle import Bundle
from qwen_lesion.runner import journal


def commitment(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def create(home: Path) -> str:
    """Make the secret, and return its commitment. It never replaces one."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with journal.lock(home):
        if (home / "secret").exists():
            found = commitment(read(home))
            raise Refusal(f"{home} has a secret already, and keeps it. Its commitment is {found}")
        if not any(home.iterdir()):
            home.chmod(0o700)
        require_private(home)
        journal.write(home / "secret", secrets.token_hex(32).encode(), mode=0o600)
    return commitment(read(home))


def read(home: Path) -> str:
    if not (home / "secret").exists():
        raise Refusal(f"{home} holds no secret: give --home, or --rehearse, or begin with --init")
    require_private(home)
    require_private(home / "secret")
    return (home / "secret").read_text("ascii", "replace")


def require_private(path: Path) -> None:
    found = path.stat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise Refusal(f"{path} must be this account's, and closed to all others (chmod go-rwx)")


def require_protected_code(home: Path) -> None:
    """Whoever can change what this process runs can read the secret. Root always can (S41)."""
    folders = [ROOT, ROOT / "__pycache__", Path(torch.__file__).parent.parent]
    paths = {
        home,
        Path(sys.executable),
        *(p for folder in folders for p in [folder, *folder.glob("*.p*")]),
    }
    paths |= {path for name in ("prereg", "data") for path in (ROOT / name).rglob("*")}
    paths = {path.resolve() for path in paths if path.exists()}
    for path in sorted(paths.union(*(inner.parents for inner in paths))):
        found = path.stat()
        # In a sticky folder above the code, such as /tmp, others cannot replace what is not theirs.
        sticky = (
            found.st_mode & stat.S_ISVTX and path not in paths and not path.is_relative_to(ROOT)
        )
        if found.st_uid not in (0, os.geteuid()) or (found.st_mode & 0o022 and not sticky):
            raise Refusal(
                f"another account can write {path}: use a copy of your own (chmod -R go-w)"
            )


def require_sealable(frozen: Bundle, study: Study, secret: str) -> None:
    if study.failed:
        raise Refusal("a gate failed in this study, so it can be checked but never scored")
    if (promised := frozen.json("seal")["commitment"]) is None:
        raise Refusal(
            "the bundle has no commitment, so it can only be rehearsed. The researcher freezes it "
            f"again with --commitment {commitment(secret)}"
        )
    if promised != commitment(secret):
        raise Refusal(
            f"the bundle is committed to another secret than this one, {commitment(secret)}"
        )


def admit(home: Path, frozen: Bundle) -> Json:
    """The shot's record with this bundle as its holder, if it may be. Nothing is written yet.

    It may be if the shot is unspent or its own. Until a result is released it may also take over
    from a bundle that it differs from only by further recorded corrections to the code.
    """
    corrections = frozen.json("seal")["corrections"]
    mine = {"bundles": [frozen.sha256], "science": frozen.science(), "corrections": corrections}
    if not (home / "shot.json").exists():
        return mine
    shot = journal.load(home / "shot.json")
    if shot["bundles"][-1] == frozen.sha256:
        return shot
    if (
        not (home / "result.json").exists()
        and shot["science"] == mine["science"]
        and shot["corrections"] == corrections[: len(shot["corrections"])] != corrections
    ):
        return shot | mine | {"bundles": [*shot["bundles"], frozen.sha256]}
    raise Refusal(
        f"this secret's one shot went to bundle {shot['bundles'][-1]}: no other is scored"
    )


def spend(home: Path, shot: Json, bits: str) -> None:
    """From here on the held-out items exist, and all their rows come from one kind of device."""
    if shot.get("bits", bits) != bits:
        raise Refusal("this device gives other numbers than the one that began the held-out rows")
    journal.save(home / "shot.json", shot | {"bits": bits})
