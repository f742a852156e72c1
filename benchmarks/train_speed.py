"""Compares halfstep's training speed and peak memory with NeMo's, on the same config, clips and threads.

Each side runs its ordinary training loop in a process of its own, one after the other. The first step
warms up and the others are timed whole: loading, features, forward, backward and optimizer. halfstep runs
before, between and after NeMo's two runs, so that a machine whose speed drifts favors neither.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean

from halfstep.data.audio.manifest import Utterance, read_manifests, write_manifest
from halfstep.data.text.config import VocabularyConfig
from halfstep.data.text.vocabulary import build_vocabulary
from halfstep.kernels.cpu import machine

HERE = Path(__file__).parent
Batches = list[list[Utterance]]


@dataclass
class Result:
    precision: str
    speed: float
    """The speed is in seconds of unpadded audio per second."""
    peak_bytes: int
    flops_per_second: float
    matmul_peak: float
    """Both are 0 for NeMo."""


def mixed_batches(clips: list[Utterance], size: int, steps: int) -> Batches:
    """Returns random batches. The largest also serves as the warm-up."""
    drawn = random.Random(0).sample(clips, size * steps)
    batches = [drawn[start : start + size] for start in range(0, len(drawn), size)]
    return [max(batches, key=lambda batch: sum(clip.duration for clip in batch)), *batches]


def sorted_batches(clips: list[Utterance], size: int, steps: int) -> Batches:
    """Returns evenly spaced batches of the corpus sorted by length. The longest is also the warm-up."""
    ordered = sorted(clips, key=lambda clip: clip.duration)
    starts = [int((len(ordered) - size) * (n + 0.5) / steps) for n in range(steps)]
    return [ordered[start : start + size] for start in [starts[-1], *starts]]


def measure(
    args: argparse.Namespace, python: str, script: str, batches: Batches, **environment: str
) -> Result:
    """Measures the fastest of the precisions."""
    overrides = [
        f"model.train_ds.batch_size={args.batch_size}",
        "model.train_ds.shuffle=false",
        *args.overrides,
    ]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder) / "clips.json"
        write_manifest(manifest, ({**c.fields, "audio_filepath": c.path} for batch in batches for c in batch))
        for precision in args.precisions:
            command = [python, HERE / script, args.config, manifest, precision, str(args.threads), *overrides]
            done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{script} failed:\n{done.stderr[-4000:]}")
            found = json.loads(done.stdout.splitlines()[-1])
            assert len(found["step_seconds"]) == len(batches) - 1
            seconds = sum(found["step_seconds"])
            audio = sum(clip.duration for batch in batches[1:] for clip in batch)
            flops, peak = found.get("flops", 0), found.get("matmul_peak", 0)
            results.append(Result(precision, audio / seconds, found["peak_bytes"], flops / seconds, peak))
    return max(results, key=lambda result: result.speed)


def pooled(results: list[Result]) -> Result:
    """Combines results, as the total work over the total time."""
    return Result(
        results[0].precision,
        harmonic_mean(result.speed for result in results),
        max(result.peak_bytes for result in results),
        harmonic_mean(result.flops_per_second for result in results),
        max(result.matmul_peak for result in results),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a NeMo YAML of a CTC or RNN-T model")
    parser.add_argument("manifest", help="with durations")
    parser.add_argument("overrides", nargs="*", help="key=value, for both sides")
    parser.add_argument("--nemo-python", required=True, help="the Python of an environment with NeMo")
    parser.add_argument("--steps", type=int, default=6, help="timed steps")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    fast = ["fp32", "bf16"] if machine.has_fast_bf16() else ["fp32"]
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=fast, help="to try")
    parser.add_argument("--pieces", type=int, help="learn a tokenizer of this size, for a config with one")
    args = parser.parse_intermixed_args()

    clips = read_manifests([args.manifest], need_text=True)
    with tempfile.TemporaryDirectory() as folder:
        if args.pieces:
            write_tokenizer(Path(folder), clips, args.pieces)
            args.overrides.append(f"model.tokenizer.dir={folder}")
        compare(args, clips)


def write_tokenizer(folder: Path, clips: list[Utterance], pieces: int) -> None:
    settings = VocabularyConfig(kind="sentencepiece", algorithm="bpe", size=pieces)
    (vocabulary := build_vocabulary(settings, [clip.text for clip in clips])).save(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary.symbols), encoding="utf-8")  # NeMo needs it


def compare(args: argparse.Namespace, clips: list[Utterance]) -> None:
    mixed, by_length = (cut(clips, args.batch_size, args.steps) for cut in (mixed_batches, sorted_batches))
    ours, results = [measure(args, sys.executable, "halfstep_train.py", mixed)], {}
    for name, batches in {"NeMo": mixed, "NeMo, sorted by length": by_length}.items():
        results[name] = measure(args, args.nemo_python, "nemo_train.py", batches)
        ours.append(measure(args, sys.executable, "halfstep_train.py", mixed))
    results["halfstep"] = pooled(ours)
    results["halfstep, reference kernels"] = measure(
        args, sys.executable, "halfstep_train.py", mixed, HALFSTEP_KERNELS="reference"
    )
    print(f"{Path(args.config).stem}, {machine.cpu_name()}, {args.threads} threads, {args.steps} steps\n")
    print("| | Precision | Audio s/s | × NeMo | × NeMo sorted | Peak memory | Share of matmul peak |")
    print("|---|---|---|---|---|---|---|")
    for name, result in results.items():
        ratios = (f"{result.speed / results[peer].speed:.1f}" for peer in ("NeMo", "NeMo, sorted by length"))
        cells = [name, result.precision, f"{result.speed:.1f}", *ratios, f"{result.peak_bytes / 1e9:.2f} GB"]
        # Each of halfstep's processes measures the peak, and the highest is nearest the truth.
        peak = max(other.matmul_peak for other in results.values() if other.precision == result.precision)
        share = (
            f"{result.flops_per_second / peak:.0%} of {peak / 1e9:.0f} GFLOP/s" if result.matmul_peak else ""
        )
        print(f"| {' | '.join([*cells, share])} |")

    print(f"\nhalfstep's three runs: {', '.join(f'{result.speed:.1f}' for result in ours)} audio s/s")


if __name__ == "__main__":
    main()
