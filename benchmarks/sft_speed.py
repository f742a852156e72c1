"""Compares the speed of LoRA fine-tuning with that of transformers and PEFT, on the same batches in fp32.

Each paragraph of the text is an example: its first half is the prompt, and the rest the response. Every
matrix of the blocks has an adapter. A step is both passes, clipping and fused AdamW. The sides take turns.
transformers runs twice: padded to the longest example of the batch, and packed by its `position_ids`.
On one thread the clock is CPU time, which other work on the machine hardly changes.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from halfstep.engine.distributed.world import World
from halfstep.engine.setup.launch import Request
from halfstep.engine.setup.run import Checked, Setup
from halfstep.kernels.cpu import machine
from halfstep.kernels.memory import keep_freed_memory
from halfstep.messages import muted
from halfstep.tasks.lm.data import TokenBatch

RATE = 1e-4
Step = Callable[[TokenBatch], float]


def our_step(args: argparse.Namespace, folder: Path) -> tuple[Step, list[TokenBatch]]:
    paragraphs = [line.split() for line in Path(args.text).read_text(encoding="utf-8").splitlines()]
    halves = [
        (words[: len(words) // 2], words[len(words) // 2 :]) for words in paragraphs if len(words) >= 20
    ]
    lines = [json.dumps({"input": " ".join(first), "output": " ".join(second)}) for first, second in halves]
    (folder / "train.jsonl").write_text("\n".join(lines[:500]))
    flags = {
        "init": args.model,
        "train": folder / "train.jsonl",
        "batch_size": args.batch_size,
        "lora": args.rank,
    }
    with muted():
        request = Request.of("sft", [], {**flags, "device": "cpu", "precision": args.precision})
        setup = Setup(request, World(), Checked(), resumes=False)
        prepared = setup.prepare(*setup.open_data())
    trainer, loader = prepared.trainer(World(), setup.precision), prepared.task.train
    batches = [loader.load(loader.plan.step(number)[0]) for number in range(args.steps + 1)]
    return lambda batch: trainer.step([batch], RATE).loss, batches


def their_step(args: argparse.Namespace, packs: bool) -> Step:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    lora = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = get_peft_model(base, lora).train()
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0, fused=True)

    def step(batch: TokenBatch) -> float:
        def rows(values: torch.Tensor, padding: int) -> torch.Tensor:
            return (
                values[None] if packs else pad_sequence(values.split(batch.lengths.tolist()), True, padding)
            )

        tokens, targets = rows(batch.tokens, 0), rows(batch.targets.where(batch.targets >= 0, -100), -100)
        layout = (
            {"position_ids": batch.positions[None]}
            if packs
            else {"attention_mask": rows(batch.tokens, -1) >= 0}
        )
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bf16"):
            loss = model(input_ids=tokens, labels=targets, shift_labels=targets, **layout).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file with a paragraph on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="after one to warm up")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    torch.set_num_threads(args.threads)
    keep_freed_memory()  # for all sides
    clock = time.process_time if args.threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        ours, batches = our_step(args, Path(folder))
    sides = {
        "PEFT, padded": their_step(args, False),
        "PEFT, packed": their_step(args, True),
        "halfstep": ours,
    }
    seconds, losses = dict.fromkeys(sides, 0.0), {side: [] for side in sides}
    for batch in batches:
        for side, step in sides.items():
            started = clock()
            losses[side].append(f"{step(batch):.5f}")
            seconds[side] += (clock() - started) * (batch is not batches[0])

    tokens = sum(batch.size for batch in batches[1:])
    padded = sum(batch.lengths.max() * len(batch.lengths) for batch in batches[1:])
    print(f"{machine.cpu_name()}, {args.threads} threads; {tokens:,} tokens, or {padded:,} with padding\n")
    print("| Side | Tokens/s | Times the first | Losses |\n|---|---|---|---|")
    for side, spent in seconds.items():
        ratio = seconds["PEFT, padded"] / spent
        print(f"| {side} | {tokens / spent:.0f} | {ratio:.2f} | {', '.join(losses[side])} |")


if __name__ == "__main__":
    main()
