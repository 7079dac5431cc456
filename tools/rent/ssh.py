"""The system's ssh and rsync, with a key made for one pod and that pod's host key pinned (S43).

The address stays in a private folder, as does all that ssh prints, since that may name it.
"""

import base64
import hashlib
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qwen_lesion.tools.rent import Ended, state_folder

REMOTE = "qwen-lesion"  # on the pod, in the home folder: all that we put there
PAUSE = 15
CONFIG = """\
HostName {host}
Port {port}
User {username}
HostKeyAlias pod
HostKeyAlgorithms ssh-ed25519
UserKnownHostsFile known_hosts
GlobalKnownHostsFile /dev/null
StrictHostKeyChecking yes
UpdateHostKeys no
IdentityFile key
IdentitiesOnly yes
IdentityAgent none
BatchMode yes
ConnectTimeout 20
ServerAliveInterval 15
"""


class Unreachable(Ended):
    """Nothing more can be fetched from this pod."""


def folder(name: str) -> Path:
    return state_folder() / name


def new_key(name: str) -> str:
    """Make an attempt's folder and its key, and return the public half."""
    folder(name).mkdir(mode=0o700, parents=True)
    command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", "key"]
    subprocess.run(command, cwd=folder(name), check=True)
    return (folder(name) / "key.pub").read_text().strip()


def forget(name: str) -> None:
    for file in ("key", "key.pub", "config", "known_hosts"):
        (folder(name) / file).unlink(missing_ok=True)


def pin(name: str, reported: dict[str, object], fingerprint: str) -> bool:
    """Trust the host key with the fingerprint that came over HTTPS. False until sshd answers."""
    address = {key: str(reported.get(key)) for key in ("host", "port", "username")}
    if not all(re.fullmatch(r"\w[\w.:-]*", value, re.ASCII) for value in address.values()):
        raise Ended("the pod's SSH address is unreadable")
    scan = ["ssh-keyscan", "-t", "ed25519", "-p", address["port"], address["host"]]
    offered = subprocess.run(scan, capture_output=True, text=True, check=False).stdout
    if not (key := re.search(r" ssh-ed25519 (\S+)", offered)):
        return False
    found = base64.b64encode(hashlib.sha256(base64.b64decode(key[1])).digest()).decode()
    if f"SHA256:{found.rstrip('=')}" != fingerprint:
        raise Ended("the host key is not the one in the pod's log")
    (folder(name) / "known_hosts").write_text(f"pod ssh-ed25519 {key[1]}\n")
    (folder(name) / "config").write_text(CONFIG.format(**address))
    return True


def wait(process: "subprocess.Popen[bytes]", check: Callable[[], None]) -> tuple[bytes, bytes]:
    """Its output. If `check` raises first, it is asked to end, and then made to."""
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=1)
            check()
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


@dataclass(frozen=True)
class Shell:
    name: str
    check: Callable[[], None]  # raises when the work has to end
    tries: int = 20  # five minutes without a connection end the lease

    @property
    def log(self) -> Path:
        return folder(self.name) / "ssh.log"

    def call(self, command: Sequence[str], dropped: Sequence[int]) -> str:
        """All our commands can be repeated, so one whose connection drops is simply sent again."""
        for _ in range(self.tries):
            self.check()
            process = subprocess.Popen(
                command,
                cwd=folder(self.name),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is the controller's to act on
            )
            output, errors = wait(process, self.check)
            with self.log.open("ab") as log:
                log.write(errors)
            if not process.returncode:
                return output.decode(errors="replace")
            if b"Host key verification failed" in errors:
                raise Unreachable("the pod's host key has changed")
            if process.returncode not in dropped:
                raise Ended("a command failed on the pod", f"see {self.log}")
            time.sleep(PAUSE)
        raise Unreachable("the connection to the pod was lost", f"see {self.log}")

    def run(self, *words: str) -> str:
        return self.call(["ssh", "-F", "config", "pod", shlex.join(words)], dropped=[255])

    def script(self, *words: str) -> str:
        return self.run("sh", f"{REMOTE}/source/tools/rent/pod.sh", *words)

    def rsync(self, *arguments: str) -> None:
        # By content: a file that arrived damaged has the right size and time.
        command = ["rsync", "-rcz", "--delete", "-e", "ssh -F config", *arguments]
        self.call(command, dropped=[10, 12, 20, 23, 30, 35, 255])

    def upload(self, local: Path, remote: str, *options: str) -> None:
        """`remote` becomes a copy of `local`. A model folder may well be made of links."""
        place = shlex.quote(f"{REMOTE}/{remote}")
        there = f"--rsync-path=mkdir -p {place} && cd {place} && rsync"
        self.rsync("--copy-links", there, *options, f"{local}/", "pod:.")

    def pipe(self, *words: str) -> str:
        """A command line for another program, whose input and output are those of `words`."""
        script = 'cd "$0" && exec ssh -F config pod "$1" 2>>ssh.log'
        return shlex.join(["sh", "-c", script, str(folder(self.name)), shlex.join(words)])
