"""Runs the examples in the manual."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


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
    exec("\n".join(examples(f"docs/{page}.md", "python")), {"__name__": page})


def test_lora_follows_eager(capsys):
    with torch.enable_grad():
        runpy.run_path(str(ROOT / "docs/examples/lora_nf4.py"), run_name="__main__")
    first, last, percent = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert last < first - 0.1 and percent < 1
