"""The server's throughput and latency with concurrent clients, beside `transcribe`, and its memory.

The clients run on the same cores as the server, and reach it on the loopback address.
"""

import argparse
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import openai

import halfstep
from halfstep.data.audio.manifest import read_manifests
from halfstep.kernels.cpu import machine
from halfstep.kernels.memory import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifest", help="with durations")
    parser.add_argument("--clips", type=int, default=80, help="taken at even steps through the manifest")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1, help="times to send the clips")
    args = parser.parse_args()
    clips = read_manifests([args.manifest], need_text=False)
    clips = clips[:: max(len(clips) // args.clips, 1)][: args.clips]
    paths, seconds = [Path(clip.path) for clip in clips], sum(clip.duration for clip in clips)
    print(f"{args.model}, {machine.cpu_name()}, {len(clips)} clips ({seconds:.0f} s), {args.clients} clients")

    keep_freed_memory()  # as the command does
    (model := halfstep.load(args.model, precision=None)).transcribe(paths[0])

    command = [sys.executable, "-m", "halfstep", "serve", args.model, "--port", "0"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(args.clients) as pool,
    ):
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

            def request(path: Path) -> tuple[str, float]:
                start = time.perf_counter()
                return client.audio.transcriptions.create(
                    file=path, model="any"
                ).text, time.perf_counter() - start

            request(paths[0])
            for number in range(1, args.rounds + 1):
                start = time.perf_counter()  # before each round, as the host's speed drifts
                expected, offline = (
                    [each.text for each in model.transcribe(paths)],
                    time.perf_counter() - start,
                )
                start = time.perf_counter()
                texts, latencies = zip(*pool.map(request, paths), strict=True)
                spent, (p50, p99) = time.perf_counter() - start, np.quantile(latencies, [0.5, 0.99])
                memory = re.search(
                    r"\nprocess_resident_memory_bytes (\S+)", urlopen(f"{url}/metrics").read().decode()
                )
                print(
                    f"{number * len(paths):,} requests: RTFx {seconds / spent:.1f} ({offline / spent:.0%}), "
                    f"p50 {p50:.2f} s, p99 {p99:.2f} s, {float(memory[1]) / 1e6:.0f} MB, "
                    f"{sum(a != b for a, b in zip(texts, expected, strict=True))} texts differ",
                    flush=True,
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
