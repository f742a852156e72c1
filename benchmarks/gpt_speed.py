"""Compares halfstep's speed and memory with transformers', for a language model on the same threads.

Both sides get the same weights and tokens, and take turns, each in a process of its own. A training step is
the forward and the backward pass, clipping and fused AdamW; transformers uses its default, fused attention.
Generation is greedy, with the cache, and includes reading the prompts. Times are medians after a warm-up.

`decoding` takes the median time between tokens, for one prompt in each precision. It compares the bytes of
the matrices that a token needs with what PyTorch's fastest reduction reads in the same time.
"""

import argparse
import os
import resource
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

SIDES = ("transformers", "halfstep")
PRECISIONS = ("fp32", "bf16", "int8")
Workload = Callable[[], object]


def their_training(args: argparse.Namespace) -> Workload:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(args.model, use_cache=False)
    config.update(
        dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop", "attention_dropout"], args.dropout)
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    tokens = torch.from_numpy(np.load(args.tokens))
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def step() -> str:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bf16"):
            loss = model(inputs, labels=inputs, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return f"{loss.item():.3f}"

    return step


def our_training(args: argparse.Namespace) -> Workload:
    from halfstep.engine.distributed.world import World
    from halfstep.engine.setup.launch import Request
    from halfstep.engine.setup.run import Checked, Setup
    from halfstep.engine.trainer import Trainer
    from halfstep.messages import muted

    config = Path(args.tokens).with_name("config.yaml")
    config.write_text(
        f"task: language\nmodel: {{dropout: {args.dropout}, attention_dropout: {args.dropout}}}\n"
        f"data: {{length: {args.length}}}\n"
        f"trainer: {{max_steps: 1, clip_norm: 1, device: cpu, precision: {args.precision}}}"
    )
    flags = {"init": args.model, "train": args.text, "batch_size": args.batch_size}
    with muted():
        setup = Setup(Request.of(config, [], flags), World(), Checked(), resumes=False)
        task = setup.prepare(*setup.open_data()).task
    trainer, (draw,) = Trainer(task, setup.config, World(), setup.precision), task.train.plan.step(0)
    batch = task.train.load(draw)
    rows = [each.view(args.batch_size, -1) for each in (batch.tokens, batch.targets)]
    np.save(args.tokens, torch.cat([rows[0], rows[1][:, -1:]], dim=1).numpy())
    return lambda: f"{trainer.step([task.train.load(draw)], 1e-5).loss:.3f}"


def prompts_from(args: argparse.Namespace) -> list[str]:
    words = Path(args.text).read_text(encoding="utf-8")[:100_000].split()
    return [" ".join(words[100 * number :][:20]) for number in range(args.prompts)]


def their_generation(args: argparse.Namespace) -> Workload:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, prompts = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), prompts_from(args)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    options = {"max_new_tokens": args.new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}

    def generate() -> list[str]:
        out = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), **options)
        return tokenizer.batch_decode(out, skip_special_tokens=True)

    return generate


def our_generation(args: argparse.Namespace) -> Workload:
    import halfstep

    model, prompts = halfstep.load(args.model, device="cpu", precision=args.precision), prompts_from(args)
    return lambda: [*map(str, model.generate(prompts, args.new_tokens, temperature=0))]


WORK = {"training": (their_training, our_training), "generation": (their_generation, our_generation)}


@cache
def workload(work: str, side: str, options: tuple[tuple[str, object], ...]) -> Workload:
    args = argparse.Namespace(**dict(options))
    torch.set_num_threads(args.threads)
    return WORK[work][SIDES.index(side)](args)


def timed(work: str, side: str, options: tuple[tuple[str, object], ...]) -> tuple[float, object, float]:
    """Returns the seconds, the result, and the process's peak memory in GB."""
    run = workload(work, side, options)
    start = time.perf_counter()
    result = run()
    return (
        time.perf_counter() - start,
        result,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6 * 1.024,
    )


def read_bandwidth(values: torch.Tensor) -> float:
    """Returns the bytes per second of the fastest of several ways to read the values."""
    rows = values.view(-1, 4096)
    ways = (
        values.sum,
        values.amax,
        lambda: rows.sum(1),
        lambda: rows @ rows[0],
        lambda: torch.dot(*values.chunk(2)),
    )
    return values.nbytes / min(timeit.timeit(way, number=1) for way in ways)


def compare_decoding(args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM

    import halfstep
    from halfstep.nn.weights import Linear

    torch.set_num_threads(args.threads)
    theirs, prompt = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        prompts_from(args)[0],
    )
    models = {name: halfstep.load(args.model, device="cpu", precision=name) for name in PRECISIONS}
    ids = torch.tensor(models["fp32"].tokenizer.encode([prompt])[0].tolist())[None]

    def token_times(name: str) -> list[float]:
        if name in models:
            chunks = models[name].stream(prompt, args.new_tokens, temperature=0)
            return [time.perf_counter() for _ in chunks]
        times = []
        streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        theirs.generate(ids, max_new_tokens=args.new_tokens, do_sample=False, streamer=streamer)
        return times[1:]  # the first is the prompt's

    values, bandwidths, gaps = torch.ones(2**27), [], {name: [] for name in (*models, "transformers")}
    for _ in range(args.rounds):
        for name, seconds in gaps.items():
            bandwidths.append(read_bandwidth(values))
            seconds.extend(np.diff(token_times(name)))
    speeds, bandwidth = {name: 1 / np.median(each) for name, each in gaps.items()}, np.median(bandwidths)
    print(f"{args.model}, {args.threads} threads; memory is read at {bandwidth / 1e9:.1f} GB/s\n")
    print(
        "| Side | Tokens/s | Times transformers | Matrices | Share of the bandwidth |\n|---|---|---|---|---|"
    )
    for name, speed in speeds.items():
        if name in models:
            layers = (each for each in models[name].network.modules() if isinstance(each, Linear))
            size = sum(each.prepacked.panels.nbytes for each in layers)
        else:
            size = sum(each.weight.nbytes for each in theirs.modules() if isinstance(each, torch.nn.Linear))
        ratio = speed / speeds["transformers"]
        print(
            f"| {name} | {speed:.1f} | {ratio:.1f} | {size / 1e6:.0f} MB | {size * speed / bandwidth:.0%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=[*WORK, "decoding"])
    parser.add_argument("text", help="a file of English text")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="fp32", help="in generation, only halfstep's"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if args.work == "decoding":
        compare_decoding(args)
        return

    rounds = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        options = (*vars(args).items(), ("tokens", f"{folder}/tokens.npy"))
        workers = {side: ProcessPoolExecutor(1, get_context("spawn")) for side in reversed(SIDES)}
        for _ in range(args.rounds + 1):
            for side, worker in workers.items():
                rounds[side].append(worker.submit(timed, args.work, side, options).result())
        for worker in workers.values():
            worker.shutdown()

    from halfstep.kernels import backend
    from halfstep.kernels.cpu import machine

    is_training = args.work == "training"
    rows, length = (args.batch_size, args.length) if is_training else (args.prompts, args.new_tokens)
    seconds = {side: statistics.median(run[0] for run in rounds[side][1:]) for side in SIDES}
    print(
        f"{args.work}, {rows} × {length} tokens, {machine.cpu_name()}, "
        f"{backend.in_use()} kernels, {args.threads} threads\n"
    )
    print(
        f"| Side | Tokens/s | Times transformers | Peak memory | {'Losses' if is_training else 'Same text'} |"
    )
    print("|---|---|---|---|---|")
    for side in SIDES:
        results = [run[1] for run in rounds[side]]
        check = ", ".join(results) if is_training else results[0] == rounds[SIDES[0]][0][1]
        speeds = f"{rows * length / seconds[side]:.1f} | {seconds[SIDES[0]] / seconds[side]:.2f}"
        print(f"| {side} | {speeds} | {rounds[side][-1][2]:.2f} GB | {check} |")


if __name__ == "__main__":
    main()
