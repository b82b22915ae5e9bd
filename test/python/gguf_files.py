"""Writes GGUF files with the `gguf` package."""

import gguf
import numpy as np
import torch
import transformers

from checkpoints import WORDS

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 96}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"max_position_embeddings": 32, "initializer_range": 0.2, "rms_norm_eps": 2**-16}
_GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 4}
#: For each architecture: its type in transformers, its settings there, and those in the file.
ARCHITECTURES = {
    "llama": ("llama", {}, {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, {}),
    "qwen3": ("qwen3", {"head_dim": 32}, {}),
    "qwen3moe": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32},
    ),
    "olmoe": (
        "olmoe",
        {"num_experts": 4, "num_experts_per_tok": 2},
        {"expert_count": 4, "expert_used_count": 2},
    ),
    "granite": (
        "granite",
        {"attention_multiplier": 0.5, "residual_multiplier": 0.25, "logits_scaling": 2.0},
        {"attention.scale": 0.5, "residual_scale": 0.25, "logit_scale": 2.0},
    ),
    "gemma2": (
        "gemma2",
        {**_GEMMA, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
        {"attention.sliding_window": 4, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "num_hidden_layers": 6},
        {"attention.sliding_window": 4, "rope.freq_base": 1e6},
    ),
}


def make_blocks(kind, rows, columns, seed=0):
    """Random bytes, in blocks that decode to numbers of about one size."""
    kind, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(seed)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    wanted = rows * columns // count
    blocks = random.integers(0, 256, (wanted * 64, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
        # The nearest to 1, in an order that has nothing to do with their sizes.
        chosen = np.sort(np.argsort(np.abs(np.log(largest)))[:wanted])
    return blocks[chosen].reshape(rows, -1)


def write_file(path, architecture, settings, tensors, **splitting):
    """`tensors` has arrays of floats, or pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in settings.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, own in tensors.items():
        data, kind = own if isinstance(own, tuple) else (own, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def describe_words():
    """SentencePiece's way, with a piece for each word and for each of its beginnings."""
    pieces = dict.fromkeys(
        f"▁{word}"[:end] for word in ("user", "assistant") for end in range(1, 11)
    )
    tokens = [*WORDS[:2], *dict.fromkeys([*pieces, *"userasitnw0123456789", "▁w"])]
    tokens += [f"▁w{number}" for number in range(96 - len(tokens))]
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
    settings = {"model": "llama", "tokens": tokens, "scores": [-float(n) for n in range(96)]}
    settings |= {"token_type": [2, 3, *[1] * 94], "add_bos_token": False, "eos_token_id": 1}
    return {f"tokenizer.ggml.{key}": own for key, own in settings.items()} | {
        "tokenizer.chat_template": template
    }


def write_model(path, architecture, kind="Q8_0", changes=None, extra=None, sizes=None, **splitting):
    """Gives the model with the decoded weights. `changes` are to the file's settings."""
    torch.manual_seed(0)
    model_type, own, stored = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | own | (sizes or {}))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    weights, tensors = dict(model.named_parameters()), dict(extra or {})
    for name in [name for name in weights if name.endswith("experts.down_proj")]:
        prefix = name.removesuffix("down_proj")
        parts = *weights.pop(f"{prefix}gate_up_proj").chunk(2, 1), weights.pop(name)
        weights |= {
            f"{prefix}{n}_proj.weight": w
            for n, w in zip(("gate", "up", "down"), parts, strict=True)
        }
    for name, weight in weights.items():
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        order = torch.arange(len(weight))
        if architecture in ("llama", "granite") and name.endswith(
            ("q_proj.weight", "k_proj.weight")
        ):
            order = order.view(-1, 2, config.head_dim // 2).mT.flatten()
        if weight.dim() == 1 or "ffn_gate_inp" in stored_name:
            weight += torch.randn_like(weight) / 4
            tensors[stored_name] = (weight + architecture.startswith("gemma")).numpy()
            continue
        blocks = gguf.quantize(weight[order].numpy(), gguf.GGMLQuantizationType[kind])
        weight[order] = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
        tensors[stored_name] = blocks, kind
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        **stored,
    }
    settings = {f"{architecture}.{key}": value for key, value in settings.items()}
    write_file(
        path, architecture, settings | describe_words() | (changes or {}), tensors, **splitting
    )
    return model
