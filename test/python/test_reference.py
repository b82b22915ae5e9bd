"""Every op and every pass has an example, which parses."""

import re

import pytest

from support import husk_opt
from test_docs import ROOT

REFERENCE = ROOT / "docs/reference"
OPS = re.findall(
    r"^### `(husk\.\w+)`(.*?)(?=^##? |^### )", (REFERENCE / "dialect.md").read_text(), re.M | re.S
)
PASSES = re.findall(
    r"^### `-(.*?)`(.*?)(?=^### |\Z)", (REFERENCE / "passes.md").read_text(), re.M | re.S
)
# An example is a fragment, which names symbols that it does not define.
UNVERIFIED = [
    "--mlir-very-unsafe-disable-verifier-on-parsing",
    "--verify-each=false",
    "--mlir-print-assume-verified",
]


def parse_fragment(text):
    """Puts it into a function, whose arguments have the types that the parser asks for."""
    defined = " ".join(re.findall(r"%\w+(?=:)|^ *%[%\w, ]+ = ", text, re.M))
    types = dict.fromkeys(
        set(re.findall(r"%\w+", text)) - set(re.findall(r"%\w+", defined)), "none"
    )
    for _ in range(len(types) + 1):
        arguments = ", ".join(f"{name}: {own}" for name, own in types.items())
        done = husk_opt(f"func.func @f({arguments}) {{\n{text}}}", *UNVERIFIED)
        if not (asked := re.search(r"'(%\w+)' expects different .*?: '(.*)' vs", done.stderr)):
            break
        types[asked[1]] = asked[2]
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("name", "section"), OPS, ids=[name for name, _ in OPS])
def test_an_ops_example_round_trips(name, section):
    (example,) = re.findall(r"```mlir\n(.*?)```", section, re.S)
    printed = parse_fragment(example)
    generic = husk_opt(printed, *UNVERIFIED, "--mlir-print-op-generic").stdout
    assert f'"{name}"' in generic
    assert husk_opt(generic, *UNVERIFIED).stdout == printed


@pytest.mark.parametrize(("name", "section"), PASSES, ids=[name for name, _ in PASSES])
def test_a_passes_example_is_a_lit_test_of_it(name, section):
    links = re.findall(r"\]\((\.\./\.\./test/.*?\.mlir)\)", section)
    assert links and all(f"--{name}" in (REFERENCE / link).read_text() for link in links)


def test_the_reference_lists_all():
    assert {name for name, _ in PASSES} >= {"husk-resolve-attributes", "convert-husk-to-linalg"}
    defined = "".join(path.read_text() for path in (ROOT / "include").rglob("*Ops.td"))
    assert len(OPS) == len(re.findall(r"^def \w+Op\b", defined, re.M))
