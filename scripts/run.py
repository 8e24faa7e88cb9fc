"""Create .venv in the checkout, then run the demo or the tests. The only requirement is Python 3.15."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# For each task: the requirement to install, and the module to run with its arguments.
TASKS = {
    "demo": (".", ["distseg", "demo", "--overwrite"]),
    "test": (".[test]", ["pytest"]),
}
# pip searches for over ten minutes for releases of boto3 and aiobotocore that agree on botocore. uv takes seconds.
INSTALL_UV = ["pip", "install", "--quiet", "uv>=0.9"]
INSTALL = ["uv", "pip", "install", f"--python={PYTHON}", "--only-binary=:all:", "--no-binary=distseg", "-qe"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to `distseg demo` or to pytest")
    options = parser.parse_args()
    if sys.version_info < (3, 15):  # noqa: UP036 - this script runs before pip has checked the version.
        sys.exit("distseg needs Python 3.15 or later.")
    if not PYTHON.exists():
        # A copied interpreter loses its relative library search path. `python -m venv` also makes symbolic links.
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    requirement, command = TASKS[options.task]
    # uv installs no bytecode, so with this variable every process would spend seconds compiling the libraries.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("Installing into .venv ...", file=sys.stderr, flush=True)
    for step in (INSTALL_UV, [*INSTALL, requirement], [*command, *options.arguments]):
        if status := subprocess.call([PYTHON, "-m", *step], cwd=ROOT):
            sys.exit(status)


if __name__ == "__main__":
    main()
