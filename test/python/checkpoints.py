"""Small checkpoints of transformers, and the commands that take them."""

import json
import subprocess

import safetensors.torch
import tokenizers
import torch
import transformers

from husk._cli import main
from husk._driver.tools import find_tool

WORDS = ["<unk>", "<end>", "user", "assistant", *(f"w{number}" for number in range(92))]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2}
TEXT = {"vocab_size": 96, "max_position_embeddings": 32}
DECODER = {**SIZES, **TEXT, "num_key_value_heads": 2, "eos_token_id": 1}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 4}
#: The class, its configuration, and the format to try.
MODELS = {
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}, "int4"),
    "qwen2": ("Qwen2ForCausalLM", DECODER, "nf4"),
    "gpt2": ("GPT2LMHeadModel", {**SIZES, **TEXT, "bos_token_id": 1, "eos_token_id": 1}, "int8"),
    "t5": (
        "T5ForConditionalGeneration",
        {**T5, "vocab_size": 96, "decoder_start_token_id": 0},
        "int4",
    ),
    "bert": ("BertModel", {**SIZES, **TEXT}, "fp8"),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 16, "patch_size": 4}, "int4"),
}


def create(name, folder):
    cls, settings, _ = MODELS[name]
    cls = getattr(transformers, cls)
    torch.manual_seed(1)
    model = cls(cls.config_class(**settings)).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template
    ).save_pretrained(folder)
    return model


def command(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def run_apart(path, inputs, *flags):
    """In husk-run, which has neither Python nor the model's code."""
    safetensors.torch.save_file(inputs, path.with_name("in"))
    subprocess.run(
        [find_tool("husk-run"), path, path.with_name("in"), "-o", path.with_name("out"), *flags],
        check=True,
    )
    return safetensors.torch.load_file(path.with_name("out"))
