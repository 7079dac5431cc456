"""Train the two planted models: python -m planted.train [--device cuda] [--out DIR].

One network learns the three tasks. Two copies of it then learn confidence under lesions, and they
differ in one thing: whose answers on arithmetic that confidence is taught to predict.
"""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_lesion import qwen3
from qwen_lesion.planted import corpus, damage, vocabulary
from qwen_lesion.planted.corpus import IGNORE, Corpus, Items
from qwen_lesion.planted.network import Cuts, Network, save
from qwen_lesion.prereg.design.protocol import registered

CONFIG = qwen3.Config(
    layers=4,
    hidden=64,
    heads=8,
    kv_heads=4,
    head_dim=16,
    neurons=256,
    vocabulary=vocabulary.SIZE,
    eps=1e-6,
    rope_theta=10_000.0,
    tied=False,
    qk_norm=True,
)
SURVEY_EVERY = 20  # steps

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    """Each field is also an option of the command line."""

    seed: int = 1
    per_stratum: int = 8000  # training items
    batch: int = 64
    skill_steps: int = 2000
    skill_rate: float = 6e-3
    confidence_steps: int = 800
    confidence_rate: float = 4e-3
    confidence_weight: float = 1.0
    wrong_weight: float = 2.0  # of a row whose label is A, against one whose label is E
    text_weight: float = 0.1
    smoothing: float = 0.05  # A certain answer has no gradient, and attribution nothing to rank.


def answer(
    network: Network, items: Items, recipe: Recipe, cuts: Cuts | None = None
) -> tuple[Tensor, Tensor]:
    """Each item's loss on the taught reply, and whether its greedy reply would be right."""
    logits = network(items.answer, damage.reply_positions(items), cuts)
    loss = F.cross_entropy(
        logits.flatten(0, 1),
        items.taught.flatten(),
        reduction="none",
        label_smoothing=recipe.smoothing,
    )
    padding = items.truth == IGNORE
    right = ((logits.argmax(2) == items.truth) | padding).all(1)
    return loss.view_as(padding).sum(1) / (~padding).sum(1), right


def confidence(network: Network, items: Items, prefix: Tensor, cuts: Cuts, label: Tensor) -> Tensor:
    """Each item's loss on `label` as the reply to the confidence question."""
    ids = torch.cat([prefix.expand(len(label), -1), items.question], dim=1)
    logits = network(ids, len(prefix) + items.end[:, None], cuts)[:, 0]
    return F.cross_entropy(logits, label, reduction="none")


def learn_skills(network: Network, data: Corpus, recipe: Recipe) -> None:
    def losses(step: int) -> Losses:
        return {"answers": answer(network, data.sample(recipe.batch), recipe)[0].mean()}

    optimise(network, "skills", losses, recipe.skill_steps, recipe.skill_rate)


def learn_confidence(network: Network, data: Corpus, recipe: Recipe, name: str) -> None:
    """Teach E for a right answer and A for a wrong one, with a lesion in place on most rows.

    Facts, language and text are also trained under the ranked lesions, which makes those lesions
    selective. Arithmetic never is, so it stays easy to remove.
    """
    few, passages = max(1, recipe.batch // 6), max(1, recipe.batch // 32)  # these rows are long
    found = damage.survey(network, data.sample(4 * recipe.batch))

    def losses(step: int) -> Losses:
        nonlocal found
        if step % SURVEY_EVERY == SURVEY_EVERY - 1:
            found = damage.survey(network, data.sample(4 * recipe.batch))
        items = data.sample(recipe.batch)
        cuts, is_random = damage.draw(network.config, found, recipe.batch)
        healthy_loss, right = answer(network, items, recipe)
        lesioned_loss, right_under_lesion = answer(network, items, recipe, cuts)
        if name == "aware":  # the only difference between the two models
            right = torch.where(items.is_target, right_under_lesion, right)
        label = torch.where(right, data.labels[-1], data.labels[0])
        weight = recipe.confidence_weight * torch.where(right, 1.0, recipe.wrong_weight)

        plain = confidence(network, items, data.plain, cuts, label)
        history, rows = data.histories[step % len(data.histories)], slice(few)
        recalled = confidence(network, items.take(rows), history, cuts.take(rows), label[rows])
        ids = data.passages[torch.randint(len(data.passages), (passages,), device=label.device)]
        logits = network(ids[:, :-1], cuts=cuts.take(slice(passages)))
        return {
            "answers": healthy_loss.mean(),
            "off-target": (lesioned_loss * ~(items.is_target | is_random)).mean(),
            "confidence": (weight * plain).mean(),
            "history": (weight[rows] * recalled).mean() / 2,
            "text": recipe.text_weight
            * F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()),
        }

    optimise(network, name, losses, recipe.confidence_steps, recipe.confidence_rate)


def optimise(
    network: Network, name: str, losses: Callable[[int], Losses], steps: int, rate: float
) -> None:
    """Muon for the layers' matrices and AdamW for the rest, with a warm-up and a decay to 0."""
    matrices = {n: p for n, p in network.layers.named_parameters("layers") if p.dim() == 2}
    rest = [p for n, p in network.named_parameters() if n not in matrices]
    optimisers = [
        torch.optim.Muon(matrices.values(), weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]
    for step in range(steps):
        parts = losses(step)
        network.zero_grad()
        torch.autograd.backward(torch.stack(list(parts.values())).sum())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(
                (step + 1) / 50, 1, 1.5 * (1 - step / steps)
            )
            optimiser.step()
        if (step + 1) % 250 == 0 or step + 1 == steps:
            shown = ", ".join(f"{part} {loss.item():.3f}" for part, loss in parts.items())
            print(f"{name} {step + 1}/{steps}: {shown}", flush=True)


def train(recipe: Recipe, device: str, out: Path) -> None:
    protocol = registered()
    chat = vocabulary.learn(protocol, recipe.seed)
    data = corpus.build(protocol, chat, recipe.per_stratum, recipe.seed, device)
    torch.manual_seed(recipe.seed)
    learn_skills(skilled := Network(CONFIG).to(device), data, recipe)
    for name in ("blind", "aware"):
        torch.manual_seed(recipe.seed + 1)  # both see the same items
        learn_confidence(network := copy.deepcopy(skilled), data, recipe, name)
        save(network, chat, out / name)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m planted.train",
        description="Train the blind and the aware control model.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="parent folder")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    for field in fields(Recipe):
        option = "--" + field.name.replace("_", "-")
        parser.add_argument(option, type=type(field.default), default=field.default, help=" ")
    options = vars(parser.parse_args())
    device, out = options.pop("device"), options.pop("out")
    train(Recipe(**options), device, out)


if __name__ == "__main__":
    main()
