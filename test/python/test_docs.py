"""Runs the examples in the manual."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from gguf_files import write_model

ROOT = Path(__file__).parents[2]
REPOSITORY = "unsloth/SmolLM2-135M-Instruct-GGUF"
LONGER = {"max_position_embeddings": 128}


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    ["getting-started", "own-format", "usage", "cuda", "simulator", "programs", "subclasses"],
)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "getting-started":  # A folder of that name stands for the hub.
        Path(REPOSITORY).mkdir(parents=True)
        write_model(Path(REPOSITORY, "SmolLM2-135M-Instruct-Q4_K_M.gguf"), "llama", sizes=LONGER)
    exec("\n".join(examples(f"docs/{page}.md", "python")), {"__name__": page})


def test_lora_follows_eager(capsys):
    with torch.enable_grad():
        runpy.run_path(str(ROOT / "docs/examples/lora_nf4.py"), run_name="__main__")
    first, last, percent = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert last < first - 0.1 and percent < 1


def test_lora_on_a_gguf_file_follows_the_dense_model(capsys, monkeypatch, tmp_path):
    write_model(tmp_path / "m.gguf", "llama", "Q4_0", sizes={"tie_word_embeddings": True})
    monkeypatch.setattr("sys.argv", ["lora_gguf.py", str(tmp_path / "m.gguf")])
    with torch.enable_grad():
        runpy.run_path(str(ROOT / "docs/examples/lora_gguf.py"), run_name="__main__")
    summary = capsys.readouterr().out.splitlines()[-1]
    first, last, percent = map(float, re.findall(r"\d+\.\d+", summary))
    assert last < first - 0.1 and percent < 1
