"""`husk compile` writes a file that gives what the checkpoint's model does, or none."""

import functools
import io
import json
import sys

import pytest
import safetensors.torch
import torch
import transformers

import husk
from checkpoints import DECODER, SIZES, TEXT, command, create, run_apart
from husk._cli import compilation, main
from husk._cli.layers import Layers
from support import assert_close


def save(cls, folder, **settings):
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def refuse(capsys, folder, *flags):
    """Gives what the command says."""
    before = sorted(folder.iterdir())
    assert main(["compile", str(folder), "-o", str(folder / "model.husk"), *map(str, flags)]) == 1
    assert sorted(folder.iterdir()) == before
    return capsys.readouterr().err


def assert_decodes(path, model, count):
    loaded, ids = husk.load(path), torch.randint(3, 90, (1, count))
    for first, end in [(0, 4), *((n, n + 1) for n in range(4, count))]:
        assert_close(loaded(ids[:, first:end]), model(ids[:, :end]).logits[:, -1])
    return loaded


def test_attention_that_counts_back_from_its_last_key(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(compilation, "_SMALL", 0)  # Its first two layers are tried.
    kinds = [[["global", "local"], 1], [["local"], 1]]
    settings = {**TEXT, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.2}
    model = save(
        transformers.GPTNeoForCausalLM,
        tmp_path,
        num_layers=3,
        attention_types=kinds,
        window_size=6,
        **settings,
    )
    assert Layers(model, lambda: None).count_needed() == 2
    command(capsys, "compile", tmp_path, "-o", tmp_path / "model.husk", "--context", 20)
    loaded = assert_decodes(tmp_path / "model.husk", model, 20)
    with pytest.raises(husk.HuskError, match="context of 20 tokens has 20 already"):
        loaded(torch.tensor([[5]]))
    loaded.reset()
    ids = torch.randint(90, (1, 20))
    assert_close(loaded(ids), model(ids).logits[:, -1])


def test_a_model_that_starts_again_past_a_threshold(tmp_path, capsys):
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    settings = DECODER | {"pad_token_id": 0, "num_hidden_layers": 1}
    model = save(
        transformers.Phi3ForCausalLM,
        tmp_path,
        original_max_position_embeddings=12,
        rope_parameters=rope,
        **settings,
    )
    said = refuse(capsys, tmp_path)
    assert "for 13 tokens" in said
    assert "The first layer that differs is model.layers.0" in said
    assert "--context 12" in said
    command(capsys, "compile", tmp_path, "-o", tmp_path / "model.husk", "--context", 12)
    assert_decodes(tmp_path / "model.husk", model, 12)


def test_a_model_that_disagrees_with_its_own_generate(tmp_path, capsys):
    model = save(
        transformers.RobertaForCausalLM,
        tmp_path,
        **SIZES | TEXT | {"num_hidden_layers": 1},
        is_decoder=True,
    )
    path = tmp_path / "model.husk"
    assert main(["compile", str(tmp_path), "-o", str(path), "--context=8"]) == 0
    assert "`generate` differs from its `forward`" in capsys.readouterr().err
    program, ids = husk.load(path), torch.arange(5, 11)[None]
    program(ids[:, :5])
    assert_close(program(ids[:, 5:]), model(ids).logits[:, -1])


def test_state_that_grows_is_refused_in_a_sentence(tmp_path, capsys, monkeypatch):
    forward = transformers.LlamaModel.forward

    @functools.wraps(forward)
    def remember(self, input_ids, *args, **kwargs):
        outputs = forward(self, input_ids, *args, **kwargs)
        for cache in (own for own in outputs.values() if isinstance(own, transformers.Cache)):
            cache.seen = torch.cat([getattr(cache, "seen", input_ids[:, :0]), input_ids], 1)
        return outputs

    monkeypatch.setattr(transformers.LlamaModel, "forward", remember)
    create("llama", tmp_path)
    assert "its cache changes seen in a way" in refuse(capsys, tmp_path)


@pytest.mark.parametrize("replacement", [None, torch.zeros(3, 3)])
def test_no_weight_is_made_up(replacement, tmp_path, capsys):
    create("llama", tmp_path)
    path, name = tmp_path / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    weights = safetensors.torch.load(path.read_bytes()) | {name: replacement}
    safetensors.torch.save_file({k: v for k, v in weights.items() if v is not None}, path)
    assert name in refuse(capsys, tmp_path)


def test_token_types_may_be_given_or_left_out(tmp_path, capsys):
    model = save(
        transformers.BertForSequenceClassification,
        tmp_path,
        **SIZES | TEXT | {"num_hidden_layers": 1},
    )
    command(capsys, "compile", tmp_path, "-o", path := tmp_path / "model.husk")
    ids = torch.randint(96, (1, 6))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for own in (inputs, inputs | {"token_type_ids": (torch.arange(6)[None] > 2).long()}):
        assert_close(husk.load(path)(**own)["logits"], model(**own).logits)
    assert_close(run_apart(path, inputs)["output.logits"], model(**inputs).logits)


def test_an_image_has_the_size_that_the_processor_gives(tmp_path, capsys):
    model = save(transformers.ResNetModel, tmp_path, embedding_size=8, hidden_sizes=[8], depths=[1])
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 24, "width": 16}}')
    command(capsys, "compile", tmp_path, "-o", tmp_path / "model.husk")
    images = torch.randn(2, 3, 24, 16)
    assert_close(
        husk.load(tmp_path / "model.husk")(images)["pooler_output"], model(images).pooler_output
    )


def test_the_checkpoints_text_and_settings_are_followed(tmp_path, capsys, monkeypatch):
    model, path = create("llama", tmp_path), tmp_path / "model.husk"
    settings = {"do_sample": True, "temperature": 1.5, "min_p": 0.05, "repetition_penalty": 1.4}
    settings |= {"no_repeat_ngram_size": 2, "suppress_tokens": [1, 7], "max_length": 18}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    for file in [*tmp_path.glob("*.json"), *tmp_path.glob("*.jinja")]:
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    command(capsys, "compile", tmp_path, "-o", path, "--precision", "exact")

    prompt = torch.tensor([[2, 9, 5, 3]])
    for flags, changes in ((("--seed", 3), {}), (("--temperature", 0), {"do_sample": False})):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffw5 w1\r\n".encode())))
        written = command(capsys, "generate", path, "-", *flags)["tokens"]
        torch.manual_seed(3)
        assert written == model.generate(prompt, **settings | changes)[0, 4:].tolist()

    path.unlink()
    for name, text, message in (
        (
            "generation_config.json",
            '{"do_sample": "false"}',
            "do_sample needs a value of type bool",
        ),
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        ("generation_config.json", '{"top_k": 5,}', "generation_config.json can't be read as JSON"),
    ):
        (tmp_path / name).write_text(text)
        assert message in refuse(capsys, tmp_path)
