"""What can be checked without installing. `make check-installs` does the rest."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from halfstep.cli import main

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def names(requirements):
    return {re.match(r"[\w.-]+", text)[0].lower().replace("_", "-") for text in requirements}


@pytest.mark.slow
def test_the_source_imports_only_what_a_user_installs():
    """Imports inside functions count too, and a package that merely comes with another does not do."""
    extras = [
        each for name, each in PROJECT["optional-dependencies"].items() if name not in ("dev", "notebooks")
    ]
    declared, providers = names(sum(extras, PROJECT["dependencies"])), packages_distributions()
    imported = {
        name.partition(".")[0]
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names])
    } - {"halfstep", "_typeshed", "pydantic_core", *sys.stdlib_module_names}
    assert "torch" in imported
    imported.remove("triton")  # PyTorch's CUDA builds bring the version that they need, and others need none
    assert {module for module in imported if not names(providers.get(module, [module])) & declared} == set()


def test_version_names_the_kernels_that_were_built(command, monkeypatch, tmp_path):
    monkeypatch.setattr(main, "_KERNELS", tmp_path)
    status, out, _ = command("--version")
    assert status == 0 and out.startswith(f"halfstep {PROJECT['version']}\n") and "none were built" in out
    (tmp_path / "_portable.abi3.so").touch()
    (tmp_path / "_avx2.abi3.so").touch()
    assert command("--version")[1].endswith("CPU kernels: avx2, portable\n")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_each_instruction_set_gets_its_own_code_and_a_failed_build_leaves_no_old_library(tmp_path):
    kernels = tmp_path / "src/halfstep/kernels/cpu"
    (kernels / "csrc").mkdir(parents=True)
    shutil.copy(ROOT / "setup.py", tmp_path)
    (tmp_path / "setup.cfg").write_text("[options]\npackage_dir = =src\n")

    def build(code):
        (kernels / "csrc/only.c").write_text(code)
        command = [sys.executable, "setup.py", "build_ext", "--inplace", "--force"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {path.name.partition(".")[0]: path.read_bytes() for path in kernels.glob("*.so")}, done.stderr

    libraries, _ = build("""
        __attribute__((visibility("default"))) const char *built =
        #if defined(__AVX512F__)
            "built for _avx512";
        #elif defined(__AVX2__)
            "built for _avx2";
        #else
            "built for _portable";
        #endif
    """)
    assert "_portable" in libraries
    assert all(f"built for {name}".encode() in library for name, library in libraries.items())
    libraries, errors = build("#error a broken kernel")
    assert not libraries and "a broken kernel" in errors
