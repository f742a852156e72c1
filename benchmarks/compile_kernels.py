"""Compiles the Triton kernels for NVIDIA GPUs, which needs none, and reports what each uses.

The launches are those of each model family's training step, and of the checks that precede a kernel's first
use. They pass through Triton's own specialization, so they get the alignment hints of real ones.
"""

import argparse
import json
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from reference_costs import Costs, counting_launches, step_costs
from synthetic_runs import FAMILIES
from triton.backends.compiler import GPUTarget

from halfstep import messages
from halfstep.config.layers import AttentionContext
from halfstep.kernels import trials
from halfstep.kernels.attention import RelativePositions, attention
from halfstep.kernels.convolution import convolve
from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import PackedLayout

MOST_SHARED = 99 * 1024
"""The shared memory of a block on the smallest GPUs that are supported, such as the A10 and the RTX 4090."""
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _largest(dtype: torch.dtype) -> None:
    """Runs the largest heads, which are Parakeet's, QuartzNet's longest filters and the widest norm."""

    def weight(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    layout, relative = PackedLayout([200], "meta"), RelativePositions(weight(399, 1024), weight(2, 8, 128))
    for own in (relative, None):
        attention(weight(200, 3072, dtype=dtype), layout, 8, AttentionContext(), own, 0.1).sum().backward()
    for kernel, dilation in [(75, 1), (87, 2)]:
        convolve(
            weight(200, 512, dtype=dtype), weight(512, 1, kernel), layout, dilation=dilation
        ).sum().backward()
    branch = Branch(weight(200, 4096, dtype=dtype), weight(4096), 1.0, 0.1)
    sum(add_and_norm(weight(200, 4096), branch, weight(4096), weight(4096), 1e-5, dtype)).sum().backward()


def launches(source: str, precision: str, folder: Path) -> list[Any]:
    if source in FAMILIES:
        return step_costs(source, folder, precision, is_tiny=False, with_kernels=True)[0].launches
    costs, dtype = Costs(), DTYPES[precision]
    with counting_launches(costs):
        if source == "largest":
            _largest(dtype)
        for name, trial in trials.TRIALS.items() if source == "trials" else ():
            if name.startswith("triton"):
                own = dtype if dtype in trial.dtypes else torch.float32
                trials.results(trial, trials.Inputs(torch.device("meta"), own, own), 0.1)
    return costs.launches


def compiled(launched: list[Any], architecture: int, seen: set[str]) -> Iterator[dict[str, Any]]:
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture, get_current_stream=id, get_current_target=lambda: target
        )
    )
    for kernel, arguments, options in launched:
        binary = kernel.jit.warmup(*arguments, grid=(1,), **options)
        if binary.hash in seen:
            continue
        seen.add(binary.hash)
        command = [
            triton.knobs.nvidia.cuobjdump.path,
            "-res-usage",
            binary.metadata_group[f"{binary.name}.cubin"],
        ]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        yield {
            "kernel": f"{kernel.jit.fn.__module__.rpartition('.')[2]}.{binary.name}",
            "architecture": architecture,
            "registers": int(usage["REG"]),
            "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
            "shared": binary.metadata.shared,
            "has_matmuls": "tt.dot" in binary.asm["ttir"],
            "has_tensor_cores": bool(
                re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", binary.asm["ptx"])
            ),
            "constants": [value for value in binary.src.constants.values() if value is not None],
        }


def faults(usage: dict[str, Any]) -> list[str]:
    found = {
        "spills registers": usage["spilled"],
        "needs too much shared memory": usage["shared"] > MOST_SHARED,
        "multiplies matrices without tensor cores": usage["has_matmuls"] and not usage["has_tensor_cores"],
    }
    return [fault for fault, is_found in found.items() if is_found]


def main() -> None:
    sources = [*FAMILIES, "largest", "trials"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=sources, help=", ".join(sources))
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=["bf16", "fp16"])
    parser.add_argument("--architectures", nargs="+", type=int, default=[80, 90, 100])
    parser.add_argument("--only", default="", help="part of a kernel's module")
    arguments, seen, has_failed = parser.parse_args(), set[str](), False
    messages.logger.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        for precision in arguments.precisions:
            launched = [
                each for source in arguments.sources for each in launches(source, precision, Path(folder))
            ]
            launched = [each for each in launched if arguments.only in each[0].jit.fn.__module__]
            for architecture in arguments.architectures:
                for usage in compiled(launched, architecture, seen):
                    has_failed |= bool(faults(usage))
                    print(json.dumps({"precision": precision, **usage, "faults": faults(usage)}), flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
