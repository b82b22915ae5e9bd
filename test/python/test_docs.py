"""Runs the examples in the manual."""

import re
from pathlib import Path

import pytest

from support import husk_opt

ROOT = Path(__file__).parents[2]


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["usage", "cuda", "simulator", "programs", "subclasses"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(f"docs/{page}.md", "python")), {"__name__": page})


def test_hand_written_ir():
    (text,) = examples("docs/tools.md", "mlir")
    assert 'husk.writeback @amplifier {"signal"' in husk_opt(text, "--husk-desugar").stdout
    misspelt = text.replace('%1 = husk.getattr %a "output"', '%1 = husk.getattr %a "outpt"')
    assert (
        "'Amplifier' object has no attribute 'outpt'" in husk_opt(misspelt, "--husk-desugar").stderr
    )
