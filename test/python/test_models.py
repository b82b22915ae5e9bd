"""Whole models through the `husk` command, husk-run and the C++ API."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import husk
from checkpoints import MODELS, WORDS, command, create, run_apart
from husk._cli import main
from husk._cli.quantize import quantize
from husk._driver.tools import find_cmake_package, find_tool
from support import INT4, assert_close, error_in_norm, quantized_linear

ROOT = Path(__file__).parents[2]


def compile_exactly(name, folder, capsys):
    model, path = create(name, folder), folder / "model.husk"
    flags = "--quantize", MODELS[name][2], "--precision", "exact", "--context", 32
    summary = command(capsys, "compile", folder, "-o", path, *flags)
    assert summary["fused"] >= 8
    assert summary["unfused"] == 0
    quantize(model, MODELS[name][2], "int8")
    return model, path


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_decoders_match_eager(name, tmp_path, capsys):
    model, path = compile_exactly(name, tmp_path, capsys)
    ids = torch.randint(2, 96, (1, 32))
    expected = model(ids).logits
    assert_close(run_apart(path, {"input_ids": ids})["output"], expected[:, -1])
    loaded = husk.load(path)
    for first, end in ((0, 5), (5, 6), (6, 8), (8, 31), (31, 32)):
        assert_close(loaded(ids[:, first:end]), expected[:, end - 1])

    if name == "llama":
        prompt = torch.tensor([[2, 9, 5, 3]])
        written = command(capsys, "generate", path, "w5 w1", "-n", 12)
        greedy = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, 4:].tolist()
        assert (written["prompt_tokens"], written["tokens"]) == (4, greedy)
        assert written["text"].split() == [WORDS[token] for token in greedy]


def test_an_encoder_decoder_matches_eager(tmp_path, capsys):
    model, path = compile_exactly("t5", tmp_path, capsys)
    ids, written = torch.randint(2, 96, (1, 7)), torch.tensor([[0, 5, 9]])
    encoded = run_apart(path, {"input_ids": ids}, "--entry", "encode")["output"].clone()
    inputs = {"decoder_input_ids": written, "encoded": encoded}
    expected = model(ids, decoder_input_ids=written).logits[:, -1]
    assert_close(run_apart(path, inputs, "--entry", "decode")["output"], expected)


def test_a_text_encoder_matches_eager(tmp_path, capsys):
    model, path = compile_exactly("bert", tmp_path, capsys)
    for batch, tokens in ((3, 9), (1, 32)):
        mask = (torch.arange(tokens) < torch.randint(3, 8, (batch, 1))).long()
        inputs = {"input_ids": torch.randint(96, (batch, tokens)), "attention_mask": mask}
        actual = run_apart(path, inputs)
        assert_close(actual["output.last_hidden_state"], model(**inputs).last_hidden_state)


def test_an_image_encoder_matches_eager(tmp_path, capsys):
    model, path = compile_exactly("vit", tmp_path, capsys)
    images = torch.randn(4, 3, 16, 16)
    assert_close(run_apart(path, {"pixel_values": images})["output.logits"], model(images).logits)


def test_the_command_on_a_quantized_checkpoint(tmp_path, capsys):
    create("llama", tmp_path)
    config = transformers.TorchAoConfig(INT4)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    model.save_pretrained(tmp_path)
    path, ids = tmp_path / "model.husk", torch.tensor([[4, 8, 15]])
    assert command(capsys, "compile", tmp_path, "-o", path)["fused"] == 14
    assert error_in_norm(husk.load(path)(ids), model(ids).logits[:, -1]) < 1e-3

    listed = command(capsys, "inspect", path, "--verify")
    assert listed["entries"][0]["inputs"][0]["shape"] == [
        1,
        {"name": "tokens", "min": 1, "max": 32},
    ]
    assert listed["bytes"]["file"] == path.stat().st_size
    assert main(["inspect", str(path)]) == 0
    assert "14 x product: int4" in capsys.readouterr().out

    def sample(seed):
        return command(capsys, "generate", path, "w1", "--raw", "--top-k", 50, "--seed", seed)

    assert sample(1)["tokens"] == sample(1)["tokens"] != sample(2)["tokens"]
    assert main(["generate", str(path), "w1", "--raw", "--top-k", "50", "--seed", "1"]) == 0
    assert capsys.readouterr().out.strip() == sample(1)["text"]

    for arguments, message in (
        (["generate", path, "w1 " * 40], "the prompt has 42 tokens"),
        (["compile", tmp_path, "-o", path, "--quantize", "int8"], "already quantized"),
        (["compile", tmp_path / "absent" / "model", "-o", path], "can't be loaded"),
        (["compile", tmp_path, "-o", tmp_path / "absent" / "model.husk"], "can't be written"),
        (["inspect", tmp_path / "config.json"], "not in the safetensors format"),
    ):
        assert main(list(map(str, arguments))) == 1
        assert message in capsys.readouterr().err


def test_help_is_quick_and_wrong_arguments_exit_with_2():
    script = "import sys; from husk._cli import main; import atexit; "
    script += "atexit.register(lambda: print('torch' in sys.modules)); main(['generate', '--help'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")
    for program in ([sys.executable, "-m", "husk", "compile"], [find_tool("husk-run")]):
        assert subprocess.run(program, capture_output=True).returncode == 2


@pytest.fixture(scope="module")
def layer_file(tmp_path_factory):
    folder, layer, x = tmp_path_factory.mktemp("layer"), quantized_linear(), torch.randn(2, 256)
    husk.export(layer, (x,)).save(folder / "layer.husk")
    safetensors.torch.save_file({"input": x}, folder / "x")
    return folder, layer(x)


def test_husk_run_times_and_refuses(layer_file):
    folder, _ = layer_file
    run = [find_tool("husk-run"), folder / "layer.husk"]
    report = json.loads(subprocess.check_output([*run, folder / "x", "--benchmark", "--json"]))
    assert report["outputs"] == {"output": {"dtype": "float32", "shape": [2, 64]}}
    assert report["benchmark"]["runs"] == 20
    refused = subprocess.run(run, capture_output=True, text=True)
    assert refused.returncode == 1
    assert "the input 'input' is missing" in refused.stderr
    needed = subprocess.check_output(["ldd", run[0]], text=True)
    names = [line.split()[0] for line in needed.splitlines()]
    assert "libtorch_cpu.so" in names
    assert not [name for name in names if any(word in name for word in ("python", "LLVM", "MLIR"))]


def test_the_manuals_cpp_example_builds_with_the_installed_package(layer_file, tmp_path):
    folder, expected = layer_file
    page = (ROOT / "docs/cpp.md").read_text()
    for language, name in (("cmake", "CMakeLists.txt"), ("cpp", "main.cpp")):
        (tmp_path / name).write_text(page.split(f"```{language}\n")[1].split("```")[0])
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run(
        [cmake, tmp_path, f"-DHusk_DIR={find_cmake_package()}"], cwd=tmp_path, check=True
    )
    subprocess.run([cmake, "--build", tmp_path], check=True)
    subprocess.run(
        [tmp_path / "example", folder / "layer.husk", folder / "x", folder / "y"], check=True
    )
    assert_close(safetensors.torch.load_file(folder / "y")["output"], expected)
