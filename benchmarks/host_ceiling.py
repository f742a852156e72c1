"""Measures how fast the host could feed a GPU, with the network replaced by a stub.

`transcribe`: the stub returns frames that the real model computed beforehand, after the time that a device of
the given speed would take. `train`: the stub is a thread that issues small operations, as the one that
launches kernels does, while the data loader's threads prepare batches.
"""

import argparse
import tempfile
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from synthetic_runs import request

import halfstep
from halfstep.data.loader import prefetched
from halfstep.engine.distributed.world import World
from halfstep.engine.setup.launch import Request
from halfstep.engine.setup.run import Checked, Setup
from halfstep.messages import muted
from halfstep.tasks.asr import pipeline, replicas

_LAUNCHES = 1400


def transcribe(arguments: argparse.Namespace) -> None:
    model, known, real = halfstep.load(arguments.model, device="cpu"), {}, replicas._forward
    device_speed = arguments.device_speed

    def stub(network: object, waves: list, *others: object) -> list[torch.Tensor]:
        if (key := tuple(map(len, waves))) not in known:
            known[key] = real(network, waves, *others)
        time.sleep(sum(key) / model.sample_rate / device_speed)
        return known[key]

    with patch.object(replicas, "_forward", stub), patch.dict(pipeline._BATCH_SECONDS, cpu=600):
        model = halfstep.load(arguments.model, device="cpu")
        model._pipeline.replicas.threads = arguments.threads
        model.transcribe(arguments.manifest)
        torch.set_num_threads(1)
        seconds, times = sum(map(sum, known)) / model.sample_rate, []
        for _ in range(arguments.rounds):
            started = time.perf_counter(), time.thread_time()
            model.transcribe(arguments.manifest)
            times.append((time.perf_counter() - started[0], time.thread_time() - started[1]))
    wall, own = map(min, zip(*times, strict=True))
    print(
        f"{seconds / wall:,.0f} audio seconds per second; for the calling thread alone, {seconds / own:,.0f}"
    )


def train(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(
            Request.of(*request("conformer", Path(folder), is_tiny=False)), World(), Checked(), resumes=False
        )
        loader, x = setup.open_data()[0].train, torch.ones(1)
        torch.set_num_threads(1)

        def launch() -> None:
            for _ in range(_LAUNCHES):
                x.add_(1).mul_(0.5).sub_(1).neg_()

        for workers in (None, 1, 8):
            draws = (draw for step in count() for draw in loader.plan.step(step))
            batches = prefetched(loader.load, draws, workers or 0, (workers or 0) + 1)
            size, started = next(batches).size, time.perf_counter()
            for _ in range(20 * arguments.rounds):
                launch()
                size += next(batches).size if workers else 0
            step = (time.perf_counter() - started) / (20 * arguments.rounds)
            speed = (
                f", {size / (time.perf_counter() - started):,.0f} audio seconds per second" if workers else ""
            )
            print(f"{workers or 'no'} loader threads: {1000 * step:.1f} ms for a step{speed}")
            batches.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    commands = parser.add_subparsers(required=True)
    (own := commands.add_parser("transcribe")).set_defaults(run=transcribe)
    own.add_argument("model")
    own.add_argument("manifest")
    own.add_argument("--device-speed", type=float, default=20_000, help="in audio seconds per second")
    own.add_argument("--threads", type=int, default=1, help="a GPU has one, and 0 turns the overlap off")
    commands.add_parser("train").set_defaults(run=train)
    with muted():
        (arguments := parser.parse_args()).run(arguments)


if __name__ == "__main__":
    main()
