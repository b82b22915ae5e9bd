"""tools/dev demo, on a small model in a folder."""

import re
import subprocess
import sys
from pathlib import Path

import tokenizers
import transformers

TOOLS = Path(__file__).parents[2] / "tools"


def demo(*arguments):
    command = [sys.executable, "-m", "bench.demo", *arguments]
    return subprocess.run(command, cwd=TOOLS, capture_output=True, text=True, check=False)


def test_demo(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=26,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    letters = tokenizers.models.BPE({chr(ord("a") + n): n for n in range(26)}, [])
    tokenizer = tokenizers.Tokenizer(letters)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)

    done = demo("--model", tmp_path, "--tokens", "5")
    assert done.returncode == 0, done.stderr
    assert "8 of 8 quantized products fused" in done.stdout
    eager, compiled = re.findall(r"ms a token.*\n  (.*)", done.stdout)
    assert eager == compiled
    assert float(re.search(r"differ from eager's by (\S+)", done.stdout)[1]) < 1e-3


def test_a_folder_without_a_model(tmp_path):
    done = demo("--model", tmp_path)
    assert done.returncode == 1
    assert f"Can't get {tmp_path}" in done.stderr
