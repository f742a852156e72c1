"""Times halfstep's training steps, and this machine's matrix-multiply peak. Run by train_speed.py."""

import json
import resource
import sys
import tempfile

import torch

import halfstep
from halfstep.observe.peak import measure


def main(config: str, manifest: str, precision: str, threads: str, *overrides: str) -> None:
    torch.set_num_threads(int(threads))
    with tempfile.TemporaryDirectory() as out:
        settings = [*overrides, "trainer.max_epochs=1"]
        flags = {"device": "cpu", "precision": precision, "log_every": 1, "profile_step": 0}
        run = halfstep.train(config, settings, train=manifest, out=out, **flags)
        rows = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()][1:]
    result = {
        "step_seconds": [row["step_seconds"] for row in rows],
        "flops": sum(row["tflops"] * row["step_seconds"] for row in rows) * 1e12,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "matmul_peak": measure(torch.device("cpu"), torch.bfloat16 if precision == "bf16" else torch.float32),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
