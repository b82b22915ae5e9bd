"""Writes a GPU kit, and runs it in the simulator with the oldest releases that Husk allows."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from check_install import check_libraries
from environment import run
from kit.write import Releases, write_kit

MAX_BYTES = 56 << 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev check-kit", description=__doc__)
    parser.add_argument("--all", action="store_true", help="run all of the kit's tests")
    selection = [] if parser.parse_args().all else ["-m", "short"]
    releases = Releases()
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = Path(scratch, "a kit"), Path(scratch, "results.json")
        if (size := write_kit(folder, releases)) > MAX_BYTES:
            sys.exit(f"The kit takes {size >> 20} MiB, and may take {MAX_BYTES >> 20}")
        script = releases.make_environment(), folder / "run.py"
        for command in (["install"], ["test", *selection], ["bench"]):
            results.unlink(missing_ok=True)
            run(*script, *command, "--simulate", "--json", results)
            if not json.loads(results.read_text()):
                sys.exit(f"run.py {command[0]} has no results")
        check_libraries(folder / "site" / "husk")
    print(f"The kit takes {size / 2**20:.1f} MiB, and works with torch {releases.torch}.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
