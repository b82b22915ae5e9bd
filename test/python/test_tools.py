"""husk-lsp-server."""

import json
import subprocess

from husk._driver.tools import find_tool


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
