"""`status` and `stop`, which need nothing but the ledger and the API key."""

import time
from contextlib import suppress

from qwen_lesion.tools.rent import iso, notebook, pods, say
from qwen_lesion.tools.rent.ledger import Ledger
from qwen_lesion.tools.rent.provider import Failure, Provider
from qwen_lesion.tools.rent.settings import GRACE


def status(ledger: Ledger, provider: Provider | None) -> None:
    """The ledger, and what the provider says to it. A pod without a controller is an alarm."""
    if provider:
        pods.reconcile(ledger, provider)
    book = ledger.read()
    for a in book.attempts.values():
        outcome = a.outcome if a.ended else f"open until {iso(a.deadline)}"
        gpu = f"{a.machine.gpu} at ${a.rate:.3f}/h"
        say(f"{iso(a.began)}  {a.purpose:<6}  {a.pod or 'no pod'}  {gpu}  ${a.usd:.2f}  {outcome}")
    say(notebook.total(book.summary()))
    if book.damaged:
        say(f"Line {book.damaged[0]} of the ledger is damaged, so more may have been spent.")
    if not provider:
        say("Without RUNPOD_API_KEY the provider was not asked whether a pod is left.")
        return
    try:
        left, unknown = pods.leftovers(ledger, provider), None
    except Failure as failure:
        if not (left := book.open):
            raise
        unknown = failure
    if not left:
        say("A fresh listing shows no pod of ours.")
        return
    with ledger.control() as alone:
        if alone:
            raise pods.stranded(ledger, provider, left[0], unknown or "no controller is at work")
    say("A controller is at work.")


def stop(ledger: Ledger, provider: Provider, now: bool, same_account: bool) -> None:
    """A live controller gets the time for an orderly end. Whatever it leaves is deleted here."""
    with suppress(OSError):  # not even a full disk may keep a pod alive
        ledger.append("halt")  # for a controller that is about to rent
        for attempt in ledger.read().open:
            say(f"Stopping {attempt.pod or attempt.name}.")
            if not attempt.stop:
                ledger.note(attempt, "stop", stop="it was told to stop", stopped=time.time())
    until = time.time() + (0 if now else GRACE)
    while True:
        with ledger.control() as alone:
            if alone or time.time() >= until or not ledger.read().open:
                pods.sweep(ledger, provider, alone and not now, same_account)
                break
        time.sleep(1)
    pods.reconcile(ledger, provider)
    say(notebook.total(ledger.read().summary()), "A fresh listing shows no pod of ours.")
