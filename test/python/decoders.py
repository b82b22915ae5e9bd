"""Small quantized decoders with a cache of fixed size, as `husk compile` saves them."""

import torch
import transformers
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

from husk._cli.cache_layers import Room
from husk._cli.caches import OwnCache

CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", "gemma3": "Gemma3ForCausalLM"}
WORDS, CONTEXT = 96, 150


def make_decoder(name, dtype=torch.bfloat16, layers=2, batch=1, **settings):
    """Gives the model, and a function from the next tokens to the logits that follow them."""
    cls = getattr(transformers, CLASSES[name])
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    if name == "gemma3":
        kinds = ["sliding_attention", "full_attention"] * (layers // 2)
        sizes |= {"sliding_window": 20, "layer_types": kinds, "query_pre_attn_scalar": 32}
    torch.manual_seed(0)
    config = cls.config_class(vocab_size=WORDS, initializer_range=0.05, **sizes | settings)
    model = cls(config).eval().to(dtype)
    for own_name, parameter in model.named_parameters():
        if "norm" in own_name:
            parameter.add_(torch.randn_like(parameter) / 4)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    model.attention_cache = OwnCache(model, Room(CONTEXT, batch))
    return model, lambda ids: model.attention_cache.append(model, ids)
