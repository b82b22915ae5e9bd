"""The dialect's attribute semantics are CPython's. HUSK_PROGRAMS says how many programs to try."""

import os
import re
import types

import pytest
import torch

from object_programs import Program
from support import husk_opt

COUNT, BATCH = int(os.environ.get("HUSK_PROGRAMS", "600")), 200


def normalize(outcome):
    """Leaves out what is worded differently in the IR, or in later Pythons."""
    outcome = re.sub(r"TypeError: (.* is not callable|.* is not a method)", "not callable", outcome)
    return outcome.removesuffix(" and no __dict__ for setting new attributes")


def read_results(module):
    """The values that the entry function of a resolved module returns."""
    body = module[module.index("func.func @seed") :]
    definitions = r'(%\w+) = (?:husk.literal <"(.*)">|husk.input (@\w+)|arith.constant (\w+))'
    values = {name: "".join(parts) for name, *parts in re.findall(definitions, body)}
    return [values[name] for name in re.search(r"return (.*?) :", body)[1].split(", ")]


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_random_programs(first):
    programs = [Program(seed) for seed in range(first, first + BATCH)]
    text = "\n// -----\n".join(program.print_ir() for program in programs)
    done = husk_opt(text, "--split-input-file", "--husk-resolve-attributes")
    diagnostics = iter(re.findall(r"^\S.*? error: (.*)", done.stderr, re.MULTILINE))

    for program, module in zip(programs, done.stdout.split("// -----"), strict=True):
        expected = program.run_python()
        if program.is_exposed and "Error: " in expected[-1]:
            assert not module.strip(), f"seed {program.seed}"
            actual, expected = [next(diagnostics)], expected[-1:]
        else:
            actual = read_results(module) if module.strip() else [next(diagnostics)]
        assert [*map(normalize, actual)] == [*map(normalize, expected)], f"seed {program.seed}"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_table_of_built_in_attributes_is_torchs():
    members = vars(torch._C.TensorBase).items()
    names = [n for n, m in members if type(m) is types.GetSetDescriptorType and n[0] != "_"]
    program = """func.func @main(%x: !husk.tensor<2xf32>) {{
      husk.setattr %x "{}" = %x : (!husk.tensor<2xf32>, !husk.tensor<2xf32>) -> ()
      return
    }}"""
    done = husk_opt(
        "\n// -----\n".join(map(program.format, names)), "--split-input-file", "--husk-desugar"
    )

    def assign(name):
        try:
            setattr(
                torch.ones(2, dtype=torch.complex64), name, torch.ones(2, dtype=torch.complex64)
            )
        except AttributeError as error:
            return f"AttributeError: {error}"
        except (TypeError, RuntimeError):
            pass
        return f"'husk.setattr' op reaches the built-in Tensor.{name}"

    errors = re.findall(r"error: ([^,\n]*)", done.stderr)
    assert errors == list(map(assign, names))
    assert len(names) > 30
