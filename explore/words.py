"""What the page and its plots call things."""

from qwen_lesion.explore.questions import Setting
from qwen_lesion.lab import readouts
from qwen_lesion.report.document import MARK

READOUTS = {
    readouts.REGISTERED: "registered question",
    readouts.BEFORE.name: "yes/no before answering",
    readouts.AFTER.name: "yes/no after answering",
    readouts.PROBABILITY: "the reply's own probability",
}


def model(setting: Setting) -> str:
    """As its protocol has it, since a page that is passed on should hold no path."""
    name = setting.run.study.protocol["model"]["id"]
    return name + " (a planted control)" * name.startswith("planted/")


def least_mass(setting: Setting) -> float:
    return setting.run.study.protocol["r1"]["min_mass"]


def marked(setting: Setting) -> str:
    return (
        f"{MARK}: the mean label mass is under {least_mass(setting):.2f}, so it is no confidence."
    )
