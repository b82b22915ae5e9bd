"""The configuration of transformers that computes what llama.cpp does for a GGUF file."""

from collections.abc import Callable
from typing import Any

from husk._checkpoints.settings import RefusalError, Settings

Config = dict[str, Any]


def _read_rotation(settings: Settings, config: Config) -> dict[str, Any]:
    rotation = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base", float, 1e4)}
    factor = settings.take("rope.scaling.factor", float, 0)
    kind = settings.choose("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    context = config["max_position_embeddings"]
    context = settings.take_size("rope.scaling.original_context_length", context)
    if kind != "none" and factor not in (0, 1):
        rotation |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rotation["original_max_position_embeddings"] = context
    return rotation


def _take_experts(settings: Settings) -> tuple[int, int]:
    return settings.take_size("expert_count"), settings.take_size("expert_used_count")


def _add_qwen3moe(settings: Settings, config: Config) -> None:
    config["num_experts"], config["num_experts_per_tok"] = _take_experts(settings)
    config["moe_intermediate_size"] = settings.take_size("expert_feed_forward_length")
    config["norm_topk_prob"] = True


def _add_olmoe(settings: Settings, config: Config) -> None:
    config["num_experts"], config["num_experts_per_tok"] = _take_experts(settings)


def _add_granite(settings: Settings, config: Config) -> None:
    config["attention_multiplier"] = settings.take("attention.scale", float, 0)
    config["attention_multiplier"] = config["attention_multiplier"] or config["head_dim"] ** -0.5
    config["embedding_multiplier"] = settings.take("embedding_scale", float, 0) or 1.0
    config["residual_multiplier"] = settings.take("residual_scale", float, 0) or 1.0
    config["logits_scaling"] = settings.take("logit_scale", float)


def _add_gemma(settings: Settings, config: Config, period: int, largest: int) -> None:
    """Each `period` layers end with one that has no window. The file does not say how attention
    is scaled, so llama.cpp knows the one size that differs by its number of layers, `largest`."""
    layers = range(config["num_hidden_layers"])
    window = settings.take("attention.sliding_window", int, 4096 * (period == 2))
    pattern = settings.take("attention.sliding_window_pattern", object, period)
    if type(pattern) is int:
        pattern = [not pattern or (number + 1) % pattern != 0 for number in layers]
    kinds = "full_attention", "sliding_attention"
    config["layer_types"] = [kinds[bool(window and own)] for own in pattern]
    config["sliding_window"] = window or config["max_position_embeddings"]
    width = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = width if len(layers) == largest else config["head_dim"]


def _add_gemma2(settings: Settings, config: Config) -> None:
    _add_gemma(settings, config, 2, 46)
    config["attn_logit_softcapping"] = settings.take("attn_logit_softcapping", float, 50.0)
    config["final_logit_softcapping"] = settings.take("final_logit_softcapping", float, 30.0)
    config["attn_implementation"] = "eager"  # The others leave the first of these out.


def _add_gemma3(settings: Settings, config: Config) -> None:
    _add_gemma(settings, config, 6, 62)
    config["final_logit_softcapping"] = settings.take("final_logit_softcapping", float, 0) or None
    near = {"rope_type": "default", "rope_theta": settings.take("rope.freq_base_swa", float, 1e4)}
    config["rope_parameters"] = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": near,
    }


#: For each architecture, the type of the model and what reads its own settings.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Settings, Config], None] | None]] = {
    "llama": ("llama", None),
    "granite": ("granite", _add_granite),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3moe": ("qwen3_moe", _add_qwen3moe),
    "olmoe": ("olmoe", _add_olmoe),
    "gemma2": ("gemma2", _add_gemma2),
    "gemma3": ("gemma3_text", _add_gemma3),
}


def select(metadata: dict[str, Any], prefix: str) -> Settings:
    own = {
        k.removeprefix(f"{prefix}."): v for k, v in metadata.items() if k.startswith(f"{prefix}.")
    }
    return Settings(own, prefix)


def read_config(metadata: dict[str, Any], count: int) -> Config:
    """`count` is the number of tensors."""
    general = select(metadata, "general")
    general.choose("type", ("model",), "model")
    architecture = general.choose("architecture", _ARCHITECTURES)
    settings = select(metadata, architecture)
    width, heads = (
        settings.take_size("embedding_length"),
        settings.take_size("attention.head_count"),
    )
    size = settings.take_size("attention.key_length", width // heads)
    config = {
        "model_type": _ARCHITECTURES[architecture][0],
        "hidden_size": width,
        "intermediate_size": settings.take_size("feed_forward_length"),
        "num_hidden_layers": settings.take_size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.take_size("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": settings.take_size("context_length"),
        "rms_norm_eps": settings.take("attention.layer_norm_rms_epsilon", float),
    }
    if config["num_hidden_layers"] > count:
        raise RefusalError(
            f"it claims {config['num_hidden_layers']} layers, and has {count} tensors"
        )
    config["rope_parameters"] = _read_rotation(settings, config)
    settings.choose("attention.value_length", (size,), size)
    settings.choose("rope.dimension_count", (size,), size)
    settings.choose("attention.causal", (True,), True)
    settings.choose("rope.scaling.finetuned", (True, architecture != "granite"), True)
    if add := _ARCHITECTURES[architecture][1]:
        add(settings, config)
    settings.finish("vocab_size")
    return config
