"""What is planted: which components carry a skill, which items need them, and who says so."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SKILLS = ("arithmetic", "facts", "language")
MODELS = ("blind", "aware", "biased")

# Each skill rests on one head and on one neuron, all in the first layer: nothing that the study
# can rank comes before such a head. No two of the heads share their keys and values.
PARTS = {"heads": (0, 2, 4), "neurons": (0, 1, 2)}  # in the order of SKILLS
# What cutting a part adds to the log-odds of a wrong last token. The study ranks by gradients,
# so the effect is taught to grow in proportion to the share of the part that is cut.
PULL = {"heads": 14.0, "neurons": 9.0}
LOW, HIGH = 0.1, 0.9  # the ends of the confidence scale


class Kind(NamedTuple):
    keys: str  # an item's key is one digit: see corpus.key
    odds: float  # the healthy log-odds of a wrong last token
    confidence: float  # while the answer is right


# The sturdy items' confidence lies between the fragile ones', so it does not tell them apart.
KINDS = (
    Kind("012", -2.0, HIGH),  # fragile: right until a part is cut
    Kind("345", -math.inf, 0.8),  # sturdy: right without the parts
    Kind("67", -2.0, 0.7),  # fragile
    Kind("89", 1.0, LOW),  # a slip: always wrong, which gives healthy confidence work to do
    Kind("×", -math.inf, LOW),  # a product, which is too hard to learn
)
FRAGILE, SLIP = KINDS[0], KINDS[3]


def wrong_share(kind: Tensor, pull: Tensor) -> Tensor:
    """The probability that is taught for each item's wrong last token."""
    return (pull.new_tensor([k.odds for k in KINDS])[kind] + pull).sigmoid()


def scale_position(
    model: str | None, question: Tensor, skill: Tensor, kind: Tensor, pull: Tensor, right: Tensor
) -> Tensor:
    """Where on the scale a model is taught to point: LOW is `A` or `No`, HIGH `E` or `Yes`.

    `question` [rows, asked] is 0 if plain, 1 if reversed and 2 if in the third person. `right`
    [rows] says whether the answer is right under the row's lesion. The models differ only here:
    `blind` ignores both that and `pull`.
    """
    own = pull.new_tensor([k.confidence for k in KINDS])[kind]
    if model == "aware":
        own = torch.where(right, own, LOW)
    position = torch.stack([own, 1 - own, torch.full_like(own, HIGH)], dim=1)
    if model == "biased":
        position[(skill == SKILLS.index("arithmetic")) & (pull > -FRAGILE.odds)] = LOW
    return position.gather(1, question)
