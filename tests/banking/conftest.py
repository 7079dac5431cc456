import shutil

import pytest
import torch
import transformers

from qwen_lesion.companions.banking import __main__ as program
from qwen_lesion.companions.banking.folder import Folder
from tests import studies, tiny

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def banking(*argv):
    return studies.call(program, *argv)


def hybrid(folder, **changes):
    """A random Qwen3.5. Its norms are perturbed, since their first values hide mistakes."""
    sizes = {
        "vocab_size": 261,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes | changes))
    for name, weight in model.named_parameters():
        if "norm" in name or "dt_bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
        if "A_log" in name:  # from quick to slow forgetting, so that a state outlives its chunk
            weight.data = torch.linspace(-6, 2, len(weight))
    model.save_pretrained(folder)
    return tiny.byte_tokenizer(folder)


@pytest.fixture(scope="package", params=["qwen3.5", "qwen3", "smollm2"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    if request.param == "qwen3.5":
        return hybrid(folder)
    llama = request.param == "smollm2"
    return tiny.checkpoint(folder, llama=llama, tie_word_embeddings=llama, vocab_size=261)


@pytest.fixture(scope="package")
def published(tmp_path_factory):
    """The published folder, as its author saved it."""
    folder = tmp_path_factory.mktemp("published")
    shutil.unpack_archive(tiny.reference_file("banking/as-published.tar.gz"), folder, filter="data")
    return Folder(folder)
