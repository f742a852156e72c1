"""Helpers that run an installed halfstep for the install checks. They need only the standard library."""

import os
import re
import subprocess
import sys
from pathlib import Path

WORST_WER = 0.1
NO_KERNELS = "kernels were not built"
SHORT_DEMO = """
import halfstep
train, test = halfstep.prepare_digits("data")
run = halfstep.train("digits", train=train, max_steps=3)
assert (run.folder / "report.html").is_file()
assert halfstep.load(run.model).evaluate(test)["utterances"] == 100
"""
IMPORT_ALL = """
import importlib, importlib.util, pkgutil, sys, halfstep
assert halfstep.__file__.startswith(sys.prefix) and not importlib.util.find_spec("pytest")
for module in pkgutil.walk_packages(halfstep.__path__, "halfstep."):
    if "._" not in module.name:
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name not in [*sys.argv[1:], "triton"]:
                raise
"""


def require(condition: object, error: str) -> None:
    if not condition:
        sys.exit(f"failed: {error}")


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Runs a command, and returns all that it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def check_demo(home: Path, has_kernels: bool, is_whole: bool) -> str:
    """Runs the demo, and returns a summary of the result."""
    version = run(home / "bin/halfstep", "--version", cwd=home)
    require(("portable" if has_kernels else "none were built") in version, version)
    command = [home / "bin/halfstep", "demo"] if is_whole else [home / "bin/python", "-c", SHORT_DEMO]
    printed = run(*command, cwd=home)
    kernels = re.search(r"(\w+) kernels\n", printed)[1] if "kernels\n" in printed else "GPU"
    require(kernels == "GPU" or (kernels != "reference") == has_kernels, f"it ran on {kernels} kernels")
    require(kernels == "GPU" or (NO_KERNELS in printed) != has_kernels, f"a wrong note:\n{printed}")
    if not is_whole:
        return f"{kernels} kernels, 3 steps"
    wer = float(re.search(r"trained on: WER ([\d.]+)%", printed)[1]) / 100
    require(wer <= WORST_WER, f"the demo's WER is {wer:.1%}")
    return f"{kernels} kernels, the whole demo, WER {wer:.1%}"
