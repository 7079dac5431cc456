"""The process that outlives the controller, and deletes the pod if nothing else has (S44).

It reads the API key from its standard input, which the controller then holds open: the end of
that input is the end of the controller, however it came.
"""

import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from qwen_lesion.prereg import ROOT
from qwen_lesion.tools.rent import Ended, iso, pods, say, ssh
from qwen_lesion.tools.rent.ledger import Attempt, Ledger
from qwen_lesion.tools.rent.provider import Provider


def start(ledger: Ledger, provider: Provider, attempt: Attempt) -> "subprocess.Popen[bytes]":
    """In a session of its own, where neither Ctrl-C nor a closed terminal reaches it."""
    with (log := ssh.folder(attempt.name) / "watchdog.log").open("ab") as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", "tools.rent.watchdog", ledger.path, attempt.name],
            cwd=ROOT,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
    assert process.stdin and process.stdout
    with process.stdout, suppress(BrokenPipeError):
        process.stdin.write(provider.key.encode() + b"\n")
        if process.stdout.readline():
            return process
    raise Ended("the watchdog did not start", f"see {log}")


def patrol(ledger: Ledger, provider: Provider, attempt: Attempt, orphaned: bool) -> None:
    """One round. Money and time come first, since they need no answer from the provider."""
    if attempt.ended:  # its create had no answer, and the pod may yet appear
        if any(pods.owns(attempt, pod) for pod in provider.pods()):
            pods.release(ledger, provider, attempt, "the pod appeared late")
        return
    spent = attempt.usd
    with suppress(OSError):
        spent = ledger.read().spent
    reason = attempt.must_stop(spent)
    if attempt.overdue(spent):
        pods.release(ledger, provider, attempt, reason or "the budget was reached")
        return
    if orphaned:
        with ledger.control() as alone:  # or else `stop` or a new controller is seeing to it
            if alone:
                pods.sweep(ledger, provider)
                return
    if attempt.pod and not reason:
        if pod := provider.pod(attempt.pod):
            reason = pods.objection(attempt := pods.adopt(ledger, attempt, pod), pod)
        elif not (attempt := ledger.latest(attempt)).ended:
            reason = "the pod has disappeared"
    if reason and not attempt.stop:
        ledger.note(attempt, "stop", stop=reason, stopped=time.time())


def main() -> None:
    ledger, provider = Ledger(Path(sys.argv[1])), Provider(sys.stdin.readline().strip())
    attempt = ledger.read().attempts[sys.argv[2]]
    say("watching")
    sys.stdout = sys.stderr
    while True:
        attempt = ledger.latest(attempt)
        if attempt.ended and (attempt.pod or attempt.refused or time.time() > attempt.deadline):
            return
        try:
            patrol(ledger, provider, attempt, bool(select.select([sys.stdin], [], [], 0)[0]))
        except pods.Stranded as alarm:
            say(iso(time.time()), *alarm.args)
        except Exception as error:  # whatever went wrong, the next round may still delete the pod
            say(f"{iso(time.time())} {type(error).__name__}: {error}")
        if not ledger.path.exists() and attempt.overdue(0) and not alive(provider, attempt):
            return
        time.sleep(pods.POLL)


def alive(provider: Provider, attempt: Attempt) -> bool:
    """Without a ledger to say that the attempt is over, only the listing can."""
    with suppress(Ended):
        return any(pods.owns(attempt, pod) for pod in provider.pods())
    return True


if __name__ == "__main__":
    main()
