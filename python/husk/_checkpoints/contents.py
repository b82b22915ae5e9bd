"""Reads what a checkpoint has for transformers: a configuration, and weights if they are packed."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from husk._checkpoints import methods
from husk._checkpoints.compressed import read_compressed
from husk._checkpoints.gguf_config import read_config, select
from husk._checkpoints.gguf_weights import rename
from husk._checkpoints.settings import RefusalError, Settings
from husk._checkpoints.source import Source
from husk.formats import GGUFTensor
from husk.formats._gguf_file import read_contents

#: transformers loads these with their own libraries, as tensor subclasses.
_DELEGATED = ("torchao", "quanto")
_METHODS = {
    "gptq": methods.read_gptq,
    "awq": methods.read_awq,
    "bitsandbytes": methods.read_bitsandbytes,
    "fp8": methods.read_fp8,
    "mxfp4": methods.read_mxfp4,
    "mlx": methods.read_mlx,
    "compressed-tensors": read_compressed,
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


@dataclasses.dataclass
class Contents:
    cls: Any
    config: Any
    is_quantized: bool
    #: Without them, transformers reads the files itself.
    weights: dict[str, torch.Tensor] | None = None
    generation: Any = None
    #: Of a GGUF file, which may also have a divisor for each frequency of its rotation.
    metadata: dict[str, Any] | None = None
    divisors: torch.Tensor | None = None


def read(source: Source) -> Contents:
    return _read_gguf(source) if source.gguf else _read_folder(source)


def _read_gguf(source: Source) -> Contents:
    from husk._checkpoints import gguf_tokenizer

    assert source.gguf
    file = read_contents(source.gguf)
    settings = read_config(file.metadata, len(file.tensors))
    divisors = file.tensors.pop("rope_freqs.weight", None)
    weights = rename(file.tensors, settings)
    if "token_embd.weight" not in file.tensors:
        raise RefusalError("it lacks the tensor token_embd.weight")
    special = gguf_tokenizer.find_special(file.metadata)
    tokens = {"bos_token_id": special.get("bos"), "pad_token_id": special.get("padding")}
    ends = gguf_tokenizer.list_ends(file.metadata) or None
    config = transformers.AutoConfig.for_model(
        **settings,
        **tokens,
        eos_token_id=special.get("eos"),
        vocab_size=len(file.tensors["token_embd.weight"]),
        tie_word_embeddings="output.weight" not in file.tensors,
        attention_bias="blk.0.attn_output.bias" in file.tensors,
        mlp_bias="blk.0.ffn_down.bias" in file.tensors,
        dtype=torch.float32,
    )
    sampling = select(file.metadata, "general.sampling")
    given = {name: sampling.take(key, float, None) for key, name in _SAMPLING.items()}
    given = given | {"do_sample": True} if given["temperature"] else {}
    generation = transformers.GenerationConfig(**tokens, eos_token_id=ends, **given)
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_quantized = any(isinstance(own, GGUFTensor) for own in file.tensors.values())
    return Contents(cls, config, is_quantized, weights, generation, file.metadata, divisors)


def _take_quantization(source: Source, config: Any) -> Any:
    """Its settings, wherever the writer has put them. They leave `config` unless transformers
    needs them."""
    given = vars(config).get("quantization_config") or vars(config).get("compression_config")
    if isinstance(given, dict) and given.get("quant_method") in _DELEGATED:
        return given
    for key in ("quantization_config", "compression_config"):
        vars(config).pop(key, None)
    if mlx := vars(config).pop("quantization", None):
        return {"quant_method": "mlx"} | mlx
    if not given and (given := source.read_json("quantize_config.json")):
        return {"quant_method": "gptq"} | given
    if isinstance(given, dict) and "load_in_4bit" in given:
        return {"quant_method": "bitsandbytes"} | given
    return given


def _read_folder(source: Source) -> Contents:
    config = transformers.AutoConfig.from_pretrained(
        source.place, trust_remote_code=False, **source.hub
    )
    named = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    cls: Any = named if is_model else transformers.AutoModel
    if not (given := _take_quantization(source, config)):
        return Contents(cls, config, False)
    settings = Settings(given, "quantization_config")
    method = settings.choose("quant_method", (*_METHODS, *_DELEGATED))
    if method in _DELEGATED:
        return Contents(cls, config, True)
    if not is_model:
        raise RefusalError(f"transformers has no architecture {config.architectures}")

    with torch.device("meta"):
        skeleton = cls(config)
    inside = f"{skeleton.base_model_prefix}."
    kinds = {name.removeprefix(inside): type(own) for name, own in skeleton.named_modules()}

    def list_classes(name: str) -> list[str]:
        # The file has a matrix for each expert, where the model has none.
        return [own.__name__ for own in kinds.get(name.removeprefix(inside), torch.nn.Linear).mro()]

    reader: Any = _METHODS[method]
    if reader is read_compressed:
        reader = functools.partial(reader, list_classes=list_classes)
    weights = source.map_tensors()
    for name, weight in list(reader(settings, weights)):
        is_turned = Conv1D.__name__ in list_classes(name.removesuffix(".weight"))
        weights[name] = weight.t() if is_turned else weight
    for name, weight in weights.items():
        if name.endswith("weight") and (weight.itemsize == 1 or not weight.is_floating_point()):
            raise RefusalError(f"{name} is {weight.dtype}, and lacks the tensors that scale it")

    generation = None
    with contextlib.suppress(OSError):
        generation = transformers.GenerationConfig.from_pretrained(source.place, **source.hub)
    return Contents(cls, config, True, weights, generation)
