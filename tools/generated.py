"""Writes the generated files that are committed. With --check, says which are outdated."""

import sys

import api_reference
import schema_classes
from environment import BUILD, ROOT

_REFERENCE = ("dialect.md", "passes.md")


def main() -> None:
    files = {own.TARGET: own.generate for own in (schema_classes, api_reference)}
    for name in _REFERENCE:
        files[ROOT / "docs/reference" / name] = (BUILD / "include/husk" / name).read_text
    for path, generate in files.items():
        if "--check" not in sys.argv:
            path.write_text(generate())
        elif path.read_text() != generate():
            sys.exit(f"{path.relative_to(ROOT)} is outdated; run tools/dev update-generated")


if __name__ == "__main__":
    main()
