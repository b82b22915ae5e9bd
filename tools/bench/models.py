"""The model that the demo and the benchmarks run."""

from typing import Any

import torch
import transformers
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 32


def seeded_llama(
    dtype: torch.dtype = torch.float32, layers: int = 30, heads: int = 9, inner: int = 1536
) -> Any:
    """Random weights, by default in the shape of the default model."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=64 * heads,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def quantize_int4(model: torch.nn.Module) -> None:
    """Quantizes every linear layer whose rows are whole groups."""
    quantize_(
        model,
        IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP)),  # type: ignore[attr-defined]
        lambda layer, _: isinstance(layer, torch.nn.Linear) and layer.in_features % GROUP == 0,
    )
