"""`husk check`."""

import argparse
import dataclasses
import os
import pkgutil
import sys

import husk
from husk._cli import print_result
from husk.errors import HuskError


def run(arguments: argparse.Namespace) -> int:
    sys.path.insert(0, os.getcwd())
    try:
        tensor = pkgutil.resolve_name(arguments.factory)()
    except Exception as error:
        raise HuskError(f"{arguments.factory} gives no tensor: {error!r}") from error
    findings = husk.check(tensor)
    name = type(tensor).__name__
    text = "\n".join(f"{f.kind}: {f.cause}\n  Cure: {f.cure}" for f in findings)
    fields = {"class": name, "findings": list(map(dataclasses.asdict, findings))}
    print_result(arguments, fields, text or f"Nothing is wrong with this {name}.")
    return int(bool(findings))
