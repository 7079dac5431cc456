"""How a study differs from the registered one, in a sentence."""

from collections import defaultdict

from qwen_lesion.report import words
from qwen_lesion.report.result import Result

NAMED = 4  # keys of one kind; the table has them all
# A key is harmless only by being listed here. Any other is named, so that no new one can hide.
SIZES = (
    *("items.dev", "items.holdout", "items.holdout_off_target"),
    *("items.sham_and_repaired", "items.max_new_tokens"),
    *("pilot.per_stratum", "pilot.keep", "fluency.paragraphs", "fluency.min_tokens", "r1.subset"),
    *("splits.screen", "grid.heads", "grid.neurons", "probe.folds", "bootstrap.draws"),
    *("controls.per_family", "controls.screen", "controls.bisections", "rehearsal.items"),
    *("history.support", "history.target_items", "history.off_target_items"),
    *("verifier.examples", "verifier.replay_items"),
)
PROMPTS = (
    *("answer.system", "answer.examples", "history.introduction", "confidence.system"),
    *("confidence.question", "confidence.demonstrations", "confidence.third_person_question"),
    "confidence.reversed_question",  # of format 2
)
PLAIN = ("the model", "the tasks", "prompts", "sizes")


def kind(key: str) -> str:
    table = key.partition(".")[0]
    if "/" in key:
        return "data files"
    if table == "model":
        return "the model"
    if table in ("target", "off_target", "tasks"):
        return "the tasks"
    if key in PROMPTS:
        return "prompts"
    if key in SIZES:
        return "sizes"
    if key == "pilot.strata":
        return "a fixed mix of problems"
    if table == "confidence":
        return "the confidence scale"
    return "seeds" if "seed" in key else "thresholds"


def summary(result: Result) -> str:
    keys = defaultdict(list)
    for found in result.data["deviations"]:
        keys[kind(found["key"])].append(found["key"])
    weighty = [f"{name} ({listed(own)})" for name, own in keys.items() if name not in PLAIN]
    kinds, said = [*(name for name in PLAIN if name in keys), *weighty], []
    if kinds:
        rest = "" if weighty else ", but in no threshold or seed"
        said.append(f"It differs from the registered study in {words.series(kinds)}{rest}.")
    if made := len(result.data["corrections"]):
        said.append(f"The code had {words.count(made, 'recorded correction')}.")
    return " ".join(said)


def listed(keys: list[str]) -> str:
    more = [f"{len(keys) - NAMED} more"] if len(keys) > NAMED else []
    return ", ".join(keys[:NAMED] + more)
