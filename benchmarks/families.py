"""Measures each model family's model FLOPs utilization (MFU) in training, and where its time goes.

Each family is profiled by `halfstep.profile` in a process of its own. The peak is measured before and after
each, and the highest figure counts for all, so that a machine whose speed drifts flatters none.
"""

import argparse
import csv
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import halfstep
from halfstep.kernels import backend
from halfstep.kernels.cpu import machine
from halfstep.messages import muted
from halfstep.observe.peak import measure

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SMALL_CONFORMER = ["model.encoder.d_model=176", "model.encoder.n_heads=4"]
BERT_BASE = ["init=google-bert/bert-base-uncased", "freeze.layers=0", "data.train.batch_tokens=4096"]
SUBWORDS = ["model.tokenizer.dir=null"]
# A NeMo file or a recipe, its overrides, its batch size and its data.
FAMILIES = {
    "Jasper 10x5": ("jasper_10x5dr.yaml", [], 4, "speech"),
    "QuartzNet 15x5": ("quartznet_15x5.yaml", [], 32, "speech"),
    "Citrinet-384": ("citrinet_384.yaml", SUBWORDS, 32, "speech"),
    "Conformer, 13M": ("conformer_ctc_char.yaml", SMALL_CONFORMER, 32, "speech"),
    "FastConformer": ("fast-conformer_ctc_bpe.yaml", SUBWORDS, 16, "speech"),
    "wav2vec 2.0 base": ("an4-finetune", [], 4, "speech"),
    "Punctuation, MiniLM": ("punctuation", [], None, "text"),
    "BERT-base, 4,096 tokens": ("punctuation", BERT_BASE, None, "text"),
    "GPT-2, 124M": ("gpt2.yaml", [], 2, "text"),
}
GPT2_CONFIG = "{task: language, init: openai-community/gpt2, data: {length: 512}, trainer: {max_steps: 9}}"
# Operations are classified by the first of these words that is in their name.
KINDS = {
    "Attention": ("attention", "move_heads"),
    "Matmuls": ("linear", "mm", "matmul", "subsample"),
    "Other convolutions": ("depthwise", "conv", "im2col"),
    "Norms, activations": (
        "norm",
        "activate",
        "moments",
        "gate",
        "glu",
        "gelu",
        "relu",
        "softmax",
        "log_sum",
    ),
}
COLUMNS = [*KINDS, "Optimizer", "Other"]


def kind_of(operation: dict[str, str]) -> str:
    if operation["phase"] == "optimizer":
        return "Optimizer"
    return next(
        (kind for kind, words in KINDS.items() if any(w in operation["name"] for w in words)), "Other"
    )


def profiled(family: str, args: argparse.Namespace) -> tuple[float, float, float, Counter[str]]:
    """Returns the peak, the FLOP/s and seconds of a step, and the shares of its time."""
    torch.set_num_threads(args.threads)
    config, overrides, batch_size, data = FAMILIES[family]
    peaks = [measure(torch.device("cpu"), DTYPES[args.precision])]
    with tempfile.TemporaryDirectory() as out, muted():
        (Path(out) / "gpt2.yaml").write_text(GPT2_CONFIG)
        paths = (Path(folder) / config for folder in (args.nemo_configs, out))
        flags = {"train": getattr(args, data), "batch_size": batch_size, "threads": args.threads, "out": out}
        config = next((path for path in paths if path.exists()), config)
        (run,) = halfstep.profile(config, overrides, device="cpu", precision=args.precision, **flags)
        shares = Counter[str]()
        for operation in csv.DictReader((run.folder / "ops.csv").read_text().splitlines()):
            shares[kind_of(operation)] += float(operation["share"])
    peak = max(*peaks, measure(torch.device("cpu"), DTYPES[args.precision]))
    shares["Other"] += 1 - shares.total()  # Python, between the operations
    return peak, run.tflops * 1e12, run.step_seconds, shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nemo_configs", help="a folder with NVIDIA's YAML files")
    parser.add_argument("speech", help="a manifest")
    parser.add_argument("text", help="ordinary English text")
    parser.add_argument("--only", default="", help="part of a family's name")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    results = {}
    for family in (family for family in FAMILIES if args.only in family):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results[family] = process.submit(profiled, family, args).result()
    peak = max(result[0] for result in results.values())
    print(f"{machine.cpu_name()}, {args.threads} threads, {backend.in_use()} kernels, {args.precision}")
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s\n")
    print(f"| Family | A step | Share of the peak | {' | '.join(COLUMNS)} |")
    print("|---" * (3 + len(COLUMNS)) + "|")
    for family, (_, flops, seconds, shares) in results.items():
        cells = [family, f"{seconds:.2f} s", f"{flops / peak:.0%}", *(f"{shares[k]:.0%}" for k in COLUMNS)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
