"""The engine must load on Python 3.12 with only the packages that a GPU image has."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "distseg").rglob("*.py")
}
ENGINE_MODULES = sorted(name for name in MODULE_PATHS if name.startswith("distseg.engine"))


def list_imports(module):
    """Parse `module` as Python 3.12. Imports under a version check are not statements of its body."""
    path = MODULE_PATHS[module]
    for node in ast.parse(path.read_bytes(), path, feature_version=(3, 12)).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from {f"{node.module}.{alias.name}" for alias in node.names} & MODULE_PATHS.keys()


def test_engine_parses_as_python_3_12_and_needs_few_packages():
    pending = ["distseg", *ENGINE_MODULES]
    imported = set()
    while pending:
        module = pending.pop()
        if module in MODULE_PATHS and module not in imported:
            pending += list_imports(module)
        imported.add(module)
    packages = {module.split(".")[0] for module in imported} - sys.stdlib_module_names
    assert packages == {"cuda", "distseg", "filelock", "llvmlite", "numba", "numpy"}


def test_engine_imports_on_python_3_12():
    """This also finds annotations with forward references, which Python 3.12 evaluates at once."""
    python = os.environ.get("DISTSEG_PYTHON_3_12") or shutil.which("python3.12")
    if not python or subprocess.run([python, "-c", "import filelock, numba, cuda"], capture_output=True).returncode:
        pytest.skip("needs Python 3.12 with numba, filelock and cuda-bindings; DISTSEG_PYTHON_3_12 names it")
    subprocess.run([python, "-B", "-c", f"import {', '.join(ENGINE_MODULES)}"], cwd=ROOT, check=True)
