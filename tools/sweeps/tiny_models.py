"""Seeded models of any architecture in transformers, as small as its configuration allows."""

import dataclasses
import re
from typing import Any

import torch
import transformers

_MAX_PARAMETERS = 50_000_000
#: For a setting whose name matches, its small value. Windows end inside of the tried context.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab": 128,
    r"hidden_size|n_embd|d_model|dim|emb(ed)?_dim|word_embed_proj_dim|embedding_(size|dim)": 64,
    r"hidden_size_global|adapter_(in_dim|out_dim|input_size)": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner": 64,
    r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers": 2,
    r"index_n_heads": 32,  # With few, many keys score zero, and any choice among them is right.
    r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads": 4,
    r"num_key_value_heads|num_kv_heads|n_kv_heads|multi_query_group_num": 4,
    r"(global_|v_|qk_nope_)?head_dim|kv_channels|(kv|q)_lora_rank|hidden_size_per_layer_input": 16,
    r"index_topk|qk_rope_head_dim|rotary_dim": 8,
    r"num_(local_)?experts|n_routed_experts|n_shared_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|moe_top_?k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_codebooks": 1,
    r"num_kv_shared_layers|pad_token_id": 0,
    r"(bos|eos|decoder_start)_token_id": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 64,
    r"sliding_window|window_size|attention_chunk_size": 8,
}


#: What some architectures need besides.
_HEADS = {"num_key_value_heads": 2, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_TOWER = {"architecture": "test_resnet", "vocab_size": 8, "vocab_offset": 120}
_EXTRAS: dict[str, dict[str, Any]] = {
    "bamba": _HEADS | {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "falcon_h1": _HEADS,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note": {
        "text_config": {"per_layer_config": {}, "sliding_window": 8, "head_dim": 24},
        "vision_config": {"per_layer_config": {}, "mlp_layer_types": ["dense"] * 2},
    },
    "gemma3n": {"vision_config": _TOWER, "audio_config": {"vocab_size": 8, "vocab_offset": 120}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrink(cls: Any, fills: bool) -> dict[str, Any]:
    """If it `fills`, a size that is None by default gets a value too."""
    settings: dict[str, Any] = {}
    default = vars(cls())
    for field in dataclasses.fields(cls):
        if isinstance(value := default.get(field.name), transformers.PreTrainedConfig):
            settings[field.name] = _shrink(type(value), fills) | {"model_type": value.model_type}
        is_size = type(field.default) is int or (fills and field.default is None)
        for pattern, small in _SIZES.items():
            if is_size and re.fullmatch(pattern, field.name):
                settings[field.name] = small
    if kinds := list(dict.fromkeys(default.get("layer_types") or ())):
        settings["layer_types"] = [kinds[0], kinds[-1]]
    if "attention_types" in default:
        settings["attention_types"] = [[["global", "local"], 1]]
    if "is_decoder" in default:
        settings["is_decoder"] = True
    return settings


def takes_tokens(model_type: str) -> bool:
    """An assistant drafts for another model, and reads that one's states."""
    return not model_type.endswith("_assistant")


def _configure(model_type: str, fills: bool) -> Any:
    cls = transformers.CONFIG_MAPPING[model_type]
    if not takes_tokens(model_type):
        text = _configure(model_type.replace("_assistant", "_text"), fills)
        return cls(text_config=text.to_dict() | _ASSISTANT, backbone_hidden_size=64)
    settings = _shrink(cls, fills)
    for name, value in _EXTRAS.get(model_type, {}).items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return cls(**settings)


def create(model_type: str) -> Any:
    try:
        return _create(model_type, fills=False)
    except Exception:
        return _create(model_type, fills=True)


def _create(model_type: str, fills: bool) -> Any:
    """Its weights are large enough that a wrong position or mask shows in the logits."""
    config = _configure(model_type, fills)
    build: Any = transformers.AutoModelForCausalLM.from_config
    if model_type.startswith("musicgen"):  # The class is that of its decoder alone.
        build = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._from_config
        config = config.decoder
    with torch.device("meta"):
        count = build(config).num_parameters()
    if count > _MAX_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = build(config, dtype=torch.float32)
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.1)
    if takes_tokens(model_type):
        model(torch.ones(1, 3, dtype=torch.int64), use_cache=False)
    return model
