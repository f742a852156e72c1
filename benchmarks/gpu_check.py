"""Checks the kernels, times each model family and runs the device tests on this machine's GPUs.

It prints a report in Markdown, and needs no data and no network. The work is done by other processes, which
are replaced if they crash, hang or corrupt their CUDA context, so that one failure hides no other.
"""

import argparse
import json
import logging
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext, suppress
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pynvml
import torch
from synthetic_runs import FAMILIES

ROOT = Path(__file__).resolve().parents[1]
_DEADLINES = {"kernels": 170, "speed": 420, "tests": 530}
"""Times are in seconds from the start."""
_SHARE_FOR_ONE = 0.4

Entry = dict[str, Any]


class Log:
    """An entry's `state` goes from `not run` through `running` to `pass`, `FAIL` or `skipped`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def read(self) -> dict[str, Entry]:
        return dict(map(json.loads, self.path.read_text().split("\n")[:-1]))

    def named(self, state: str) -> list[str]:
        return [name for name, entry in self.read().items() if entry["state"] == state]

    def write(self, name: str, state: str, detail: str = "", **figures: float) -> None:
        first_line = next(iter(detail.strip().splitlines()), "")[:200]
        with self.path.open("a") as file:
            print(json.dumps([name, {"state": state, "detail": first_line, **figures}]), file=file)

    def plan(self, names: list[str]) -> list[str]:
        """Returns the names that no earlier process has started."""
        known = self.read()
        for name in names:
            if name not in known:
                self.write(name, "not run", "the time ran out")
        return self.named("not run")


def supervise(command: list[str], log: Log, seconds: float) -> None:
    """Restarts the command for as long as it makes progress and work is left."""
    deadline, most, output = time.time() + seconds, _SHARE_FOR_ONE * seconds, log.path.with_suffix(".out")
    while time.time() < deadline:
        before, started, error = log.read(), time.time(), ""
        with output.open("w") as file:
            worker = subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, start_new_session=True)
        try:
            while worker.poll() is None and not error:
                time.sleep(0.1)
                if time.time() > min(deadline, max(started, log.path.stat().st_mtime) + most):
                    error = "the time ran out" if time.time() > deadline else f"no result in {most:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # with the processes that it started
            worker.wait()
        lines = output.read_text(errors="replace").strip().splitlines() or [""]
        last_line = ([line for line in lines if re.search(r"(Error|error|Exception):", line)] or lines)[-1]
        error = error or f"the process ended with status {worker.returncode}: {last_line}"
        is_stuck = log.read() == before
        for name in log.named("running") or ["start-up"] * is_stuck:
            log.write(name, "FAIL", error)
        if is_stuck or not log.named("not run"):
            return


def _exit_if_cuda_failed() -> None:
    """Exits if the CUDA context is corrupt, since every later CUDA call would fail."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)


class _Recorder:
    """A pytest plugin that logs each test's result."""

    def __init__(self, log: Log) -> None:
        self.log = log

    @staticmethod
    def _name(node: str) -> str:
        file, test = node.split("::")
        for device in ("cuda", "mock"):
            test = test.replace(f"[{device}]", "").replace(f"[{device}-", "[")
        return f"{Path(file).stem}: {test}".replace("test_", "")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.log.write(report.nodeid, "FAIL", report.longreprtext.splitlines()[-1])

    def pytest_collection_finish(self, session: Any) -> None:
        left = self.log.plan([self._name(item.nodeid) for item in session.items])
        session.items[:] = [item for item in session.items if self._name(item.nodeid) in left]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.log.write(self._name(nodeid), "running")

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = self._name(report.nodeid)
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.log.write(name, "FAIL", crash.message if crash else report.longreprtext)
            _exit_if_cuda_failed()
        elif report.skipped:
            self.log.write(name, "skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif report.when == "call":
            self.log.write(name, "pass")


def run_tests(log: Log, on_cpu: bool) -> None:
    import pytest

    files = ["tests/gpu/test_one_gpu.py", "tests/observe/test_profile_cuda.py", "tests/gpu/test_two_gpus.py"]
    chosen = ["-m", "not cuda", "-k", "mock"] if on_cpu else ["-m", "cuda"]
    options = ["-q", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    pytest.main([*files, *chosen, *options], [_Recorder(log)])


def _compile(name: str, dtype: torch.dtype) -> None:
    """Fills Triton's cache. A failure shows when the kernel is tried in earnest."""
    from halfstep.kernels import choices, trials

    with suppress(Exception), choices.only(name), torch.autograd.set_multithreading_enabled(False):
        for rate in (0.0, 0.1):
            trials.results(trials.TRIALS[name], trials.Inputs(torch.device("cuda"), dtype, dtype), rate)


def run_kernels(log: Log, on_cpu: bool) -> None:
    from halfstep.kernels import backend, choices, trials
    from halfstep.kernels.devices import fast_fp32

    device = torch.device("cpu" if on_cpu else "cuda")
    if on_cpu:
        trials.LENGTHS, trials.WIDTH = (9, 1), 16
    names, used = log.plan([*trials.TRIALS]), (torch.bfloat16, torch.float32)
    if not on_cpu and choices.has_triton(device):
        jobs = [(name, dtype) for name in names for dtype in used if dtype in trials.TRIALS[name].dtypes]
        with ProcessPoolExecutor(min(os.cpu_count() or 1, 8), get_context("spawn")) as pool:
            for _ in as_completed(pool.submit(_compile, *job) for job in jobs):
                log.path.touch()
    for name in names:
        if not (name.startswith("triton") if on_cpu else choices.has_triton(device)):
            log.write(name, "skipped", "it needs Triton, and an Ampere GPU or a later one")
            continue
        log.write(name, "running")
        dtype = min(trials.TRIALS[name].dtypes, key=lambda each: each != torch.bfloat16)
        forced = backend.forced(backend.TRITON) if on_cpu else nullcontext()
        with forced, fast_fp32(device), torch.autograd.set_multithreading_enabled(False):
            figures = {"error": trials.largest_error(name, device, dtype)}
            for key, only in {} if on_cpu else {"seconds": name, "reference_seconds": ""}.items():
                figures[key] = trials.seconds(name, only, device, dtype)
        for each in () if on_cpu else set(used) & set(trials.TRIALS[name].dtypes):
            choices.is_chosen(name, device, each)  # so that no training has to wait for the verdict
        log.write(name, "pass" if figures["error"] <= trials.TOLERANCES[dtype] else "FAIL", **figures)


def _measured(name: str, folder: Path, on_cpu: bool) -> dict[str, float]:
    from peer_speed import peer_speed
    from step_speed import step_speed

    from halfstep.kernels import backend

    family, precision, devices, how = name.split()
    if how in ("NeMo", "transformers"):
        return peer_speed(family, precision, folder, on_cpu=on_cpu)
    with backend.forced(backend.REFERENCE) if how == "references" else nullcontext():
        return step_speed(family, precision, int(devices), folder, on_cpu=on_cpu, compiles=how == "compile")


def run_speed(log: Log, on_cpu: bool) -> None:
    from peer_speed import PEERS, python_of

    from halfstep import messages

    messages.logger.setLevel(logging.ERROR)
    best = "fp32" if on_cpu else "fp16" if torch.cuda.get_device_capability()[0] < 8 else "bf16"
    rows = [(family, best, 1, how) for how in ("kernels", "references") for family in FAMILIES]
    rows += [
        (family, best, 1, peer)
        for family, peer in PEERS.items()
        if python_of(peer) and not (on_cpu and family == "transducer")
    ]  # NeMo trains a TDT only on a GPU
    doubled = ["gpt"] if on_cpu else ["gpt", "quartznet"] * (torch.cuda.device_count() > 1)
    rows += [(family, best, 2, "kernels") for family in doubled]
    rows += [("conformer", best, 1, "compile")] * (not on_cpu)  # what takes longest comes last
    for name in log.plan([" ".join(map(str, row)) for row in rows]):
        log.write(name, "running")
        try:
            log.write(name, "pass", **_measured(name, log.path.parent, on_cpu))
        except Exception as error:
            is_too_large = isinstance(error, torch.OutOfMemoryError) or "does not fit in memory" in str(error)
            log.write(name, *(("skipped", "out of memory") if is_too_large else ("FAIL", f"{error!r}")))
            _exit_if_cuda_failed()


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield ""
    for cells in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _machine(on_cpu: bool) -> list[list[str]]:
    commit = driver = nccl = "none"
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(describe, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    with suppress(AttributeError, RuntimeError):
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    rows = [
        ["halfstep", f"{version('halfstep')}, commit {commit}"],
        ["System", f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores"],
        ["PyTorch", torch.__version__],
        ["CUDA, cuDNN, NCCL", f"{torch.version.cuda}, {torch.backends.cudnn.version()}, {nccl}".lower()],
        ["Driver", driver],
    ]
    if on_cpu:
        return [
            *rows,
            [
                "GPU",
                "none used: interpreted kernels, mock GPUs, and tiny models timed on the CPU",
            ],
        ]
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        rows.append(
            [f"GPU {number}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"]
        )
    return rows


def _result(entry: Entry) -> str:
    return ": ".join(filter(None, [entry["state"], entry["detail"]]))


def _kernel_row(item: tuple[str, Entry]) -> list[str]:
    name, entry = item
    times = (
        f"{1000 * entry[key]:,.2f} ms" if key in entry else "" for key in ("seconds", "reference_seconds")
    )
    return [f"`{name}`", _result(entry), f"{entry['error']:.2%}" if "error" in entry else "", *times]


def _speed_row(name: str, entry: Entry, on_cpu: bool) -> list[str]:
    family, *how = name.split()
    cells = [family if on_cpu or family not in FAMILIES else FAMILIES[family].title, *(how or ["", "", ""])]
    if entry["state"] != "pass":
        return [*cells, _result(entry), "", "", "", ""]
    unit, rate = next((key, value) for key, value in entry.items() if key.endswith("_per_second"))
    return [
        *cells,
        f"{1000 * entry['step_seconds']:,.1f} ms",
        f"{rate:,.0f} {unit.removesuffix('_per_second').replace('_seconds', ' s')}/s",
        f"{entry['tflops']:.3g}",
        f"{entry['mfu']:.1%}" if "mfu" in entry else "",
        f"{entry['peak_memory_bytes'] / 2**30:.1f} GiB",
    ]


def report(
    tests: dict[str, Entry], speed: dict[str, Entry], kernels: dict[str, Entry], on_cpu: bool
) -> Iterator[str]:
    states = [entry["state"] for entry in (*tests.values(), *speed.values(), *kernels.values())]
    yield "### halfstep GPU check: " + ", ".join(f"{states.count(s)} {s}" for s in sorted(set(states)))
    yield from _table(["", ""], _machine(on_cpu))
    yield from _table(
        ["Kernel", "Result", "Error", "Time", "Reference's time"], [*map(_kernel_row, kernels.items())]
    )
    header = [
        "Training",
        "Precision",
        "Devices",
        "With",
        "Step",
        "Throughput",
        "TFLOPS each",
        "MFU",
        "Peak memory",
    ]
    yield from _table(header, [_speed_row(name, speed[name], on_cpu) for name in sorted(speed)])
    yield from _table(["Check", "Result"], [[f"`{name}`", _result(entry)] for name, entry in tests.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu", action="store_true", help="test on mock GPUs, and time tiny models on the CPU"
    )
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments, entries = parser.parse_args(), {}
    if arguments.worker:
        work = {"kernels": run_kernels, "speed": run_speed, "tests": run_tests}[arguments.worker.stem]
        return work(Log(arguments.worker), arguments.cpu)
    if not arguments.cpu and not torch.cuda.is_available():
        why = "finds no GPU: check `nvidia-smi`" if torch.version.cuda else "was built without CUDA"
        sys.exit(
            f"PyTorch {torch.__version__} {why}. `make gpu-check FLAGS=--cpu` tries the check on the CPU."
        )
    if arguments.cpu:
        os.environ["TRITON_INTERPRET"] = "1"
    with tempfile.TemporaryDirectory(prefix="halfstep-") as folder:
        began = time.time()
        for kind, deadline in _DEADLINES.items():
            seconds = began + deadline - time.time()
            print(f"{kind}: at most {seconds:.0f} s", file=sys.stderr)
            log = Log(Path(folder, f"{kind}.jsonl"))
            supervise([sys.executable, __file__, "--worker", str(log.path), *sys.argv[1:]], log, seconds)
            entries[kind] = log.read()
    print("\n".join(report(entries["tests"], entries["speed"], entries["kernels"], arguments.cpu)))
    sys.exit(any(each["state"] in ("FAIL", "not run") for own in entries.values() for each in own.values()))


if __name__ == "__main__":
    main()
