"""husk-lsp-server, and the reference that TableGen writes."""

import json
import subprocess
from pathlib import Path

import pytest

from husk._tools import find_tool

ROOT = Path(__file__).parents[2]


def test_the_language_server_verifies_the_dialect():
    document = {
        "uri": "file:///a.mlir",
        "languageId": "mlir",
        "version": 1,
        "text": "husk.class @A bases [@B] {}",
    }
    messages = [
        {"id": 0, "method": "initialize", "params": {"capabilities": {}}},
        {"method": "textDocument/didOpen", "params": {"textDocument": document}},
        {"id": 1, "method": "shutdown"},
        {"method": "exit"},
    ]
    bodies = (json.dumps({"jsonrpc": "2.0", **message}) for message in messages)
    stream = "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies)
    output = subprocess.check_output([find_tool("husk-lsp-server")], input=stream.encode())
    assert b"has the base @B, which is not a class" in output


@pytest.mark.parametrize("name", ["dialect.md", "passes.md"])
def test_the_reference_is_current(name):
    generated = (ROOT / ".build/dev/include/husk" / name).read_text()
    advice = "run: cmake --build --preset dev --target update-reference"
    assert (ROOT / "docs/reference" / name).read_text() == generated, advice
