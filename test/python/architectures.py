"""Small seeded models with experts, recurrent layers, windows or an encoder."""

import torch
import transformers

from husk._cli.quantize import quantize

WORDS = 96
_BASE = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
_BASE |= {"eos_token_id": None}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
_DENSE = _BASE | _ATTENTION | {"max_position_embeddings": 1024}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_CHOICE = {"num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_SCAN = {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 64}
_SPEECH = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 64}
for side in ("encoder", "decoder"):
    _SPEECH |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
_ENDS = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}

WITH_EXPERTS = {
    "qwen3_moe": _DENSE | _CHOICE | {"num_experts": 6, "moe_intermediate_size": 32},
    "mixtral": _DENSE | _CHOICE | {"num_local_experts": 4},
    "olmoe": _DENSE | _CHOICE | {"num_experts": 6},
    "gpt_oss": _DENSE | _CHOICE | _WINDOWS | {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v3": _DENSE
    | _CHOICE
    | _LATENT
    | {"n_routed_experts": 4, "moe_intermediate_size": 32, "first_k_dense_replace": 1},
}
DECODERS = WITH_EXPERTS | {
    "qwen3_5_text": _DENSE | _DELTA | {"head_dim": 32},
    "lfm2": _DENSE | {"layer_types": ["conv", "full_attention"]},
    "mamba2": _BASE | _SCAN,
    "gemma3_text": _DENSE | _WINDOWS | {"head_dim": 16},
}
WITH_ENCODER = {
    "t5": _ENDS | {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4},
    "whisper": _ENDS | _SPEECH | {"bos_token_id": 2, "begin_suppress_tokens": None},
}
_OTHERS = {"llama": _DENSE, "mamba": _BASE | {"state_size": 8}}
_FACTORIES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def create(name, **changes):
    settings = (DECODERS | WITH_ENCODER | _OTHERS)[name] | changes
    factory = getattr(transformers, _FACTORIES.get(name, "AutoModelForCausalLM"))
    torch.manual_seed(0)
    model = factory.from_config(transformers.AutoConfig.for_model(name, **settings))
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.1)
    return model


def create_quantized(name, **changes):
    """As `husk compile --quantize int4` makes it."""
    quantize(model := create(name, **changes), "int4", "int8")
    return model


def draw_source(name, length):
    return torch.randn(1, 8, 20) if name == "whisper" else torch.randint(3, WORDS, (1, length))
