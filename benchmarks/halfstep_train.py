"""Times halfstep's training steps, and this machine's matrix-multiply peak. Run by train_speed.py."""

import json
import resource
import sys
import tempfile
import time

import torch

import halfstep
from halfstep.kernels.linear import linear


def matmul_peak(dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of many large products, through PyTorch's libraries or our own kernel."""
    a, b = torch.randn(2, 2048, 2048).to(dtype)
    image, kernel = a[None, None].permute(0, 3, 1, 2), b[:, :, None, None]
    times = []
    for product in [lambda: a @ b, lambda: linear(a, b), lambda: torch.conv2d(image, kernel)] * 10:
        start = time.perf_counter()
        product()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def main(config: str, manifest: str, precision: str, threads: str, *overrides: str) -> None:
    torch.set_num_threads(int(threads))
    with tempfile.TemporaryDirectory() as out:
        settings = [*overrides, "trainer.max_epochs=1"]
        run = halfstep.train(
            config, settings, train=manifest, out=out, device="cpu", precision=precision, log_every=1
        )
        rows = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()][1:]
    result = {
        "step_seconds": [row["step_seconds"] for row in rows],
        "flops": sum(row["tflops"] * row["step_seconds"] for row in rows) * 1e12,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "matmul_peak": matmul_peak(torch.bfloat16 if precision == "bf16" else torch.float32),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
