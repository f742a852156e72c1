"""Gives a family's model and batches to NeMo or transformers, and returns the speed of its steps there."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from step_speed import BATCHES
from synthetic_runs import request
from torch.nn.utils.rnn import pad_sequence

from halfstep.engine.distributed.world import World
from halfstep.engine.precision import Precision
from halfstep.engine.setup.launch import Request
from halfstep.engine.setup.run import Checked, Setup
from halfstep.models.gpt.hf import export_config
from halfstep.tasks.asr.nemo.export import write_nemo

PEERS = dict.fromkeys(["quartznet", "jasper", "conformer", "transducer"], "NeMo") | dict.fromkeys(
    ["wav2vec2", "punctuation", "gpt", "rotary-gpt"], "transformers"
)


def python_of(peer: str) -> str | None:
    """NeMo may have an environment of its own, whose Python is named by NEMO_PYTHON."""
    own = sys.executable if find_spec(peer.lower()) else None
    return os.environ.get("NEMO_PYTHON", own) if peer == "NeMo" else own


def _padded(rows: Any, value: int = 0) -> torch.Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=value)


def _sizes(encoder: Any) -> dict[str, int]:
    names = {"hidden_size": "width", "num_hidden_layers": "layers", "num_attention_heads": "heads"}
    return {theirs: getattr(encoder, ours) for theirs, ours in names.items()} | {
        "intermediate_size": encoder.feed_forward
    }


def _job(family: str, task: Any, config: Any, batches: list[Any], folder: Path) -> dict[str, Any]:
    if PEERS[family] == "NeMo":
        write_nemo(folder / "model.nemo", task.model, task.vocabulary)
        given = [
            {"waves": _padded(each.waves), "samples": torch.tensor([*map(len, each.waves)])}
            | {"tokens": _padded(each.tokens), "counts": torch.tensor([*map(len, each.tokens)])}
            for each in batches
        ]
        return {"batches": given}
    if family == "wav2vec2":
        settings = {
            "model_type": family,
            "vocab_size": task.model.head.blank + 1,
            "pad_token_id": task.model.head.blank,
        }
        settings |= _sizes(config.model.encoder) | {
            "layerdrop": config.model.encoder.layer_drop,
            "mask_time_length": 2,
        }
        given = [
            {"input_values": _padded(each.waves), "labels": _padded(each.tokens, -100)} for each in batches
        ]
        return {"class": "AutoModelForCTC", "config": settings, "batches": given}
    if family == "punctuation":
        rows = [_padded((each.tokens + 1).split(each.lengths)) for each in batches]
        given = [
            {"input_ids": (each - 1).clamp_min(0), "attention_mask": each > 0, "labels": each % 2}
            for each in rows
        ]
        settings = {"model_type": "bert", **_sizes(config.model.encoder)}
        return {"class": "AutoModelForTokenClassification", "config": settings, "batches": given}
    given = [
        dict.fromkeys(["input_ids", "labels"], each.tokens.view(len(each.lengths), -1).long())
        for each in batches
    ]
    settings = export_config(config.model) | {"vocab_size": len(task.model.embedding.tokens.weight)}
    return {"class": "AutoModelForCausalLM", "config": settings, "batches": given}


def peer_speed(family: str, precision: str, folder: Path, *, on_cpu: bool) -> dict[str, float]:
    """Times a bare loop with AdamW, on batches that are already padded and in memory."""
    setup = Setup(Request.of(*request(family, folder, is_tiny=on_cpu)), World(), Checked(), resumes=False)
    task = setup.prepare(*setup.open_data()).task
    batches = [task.train.load(task.train.plan.step(step)[0]) for step in range(BATCHES)]
    with tempfile.TemporaryDirectory(dir=folder) as own:
        job = _job(family, task, setup.config, batches, Path(own))
        job |= {"device": "cpu" if on_cpu else "cuda", "dtype": Precision(precision, "").dtype}
        torch.save(job, Path(own, "job.pt"))
        command = [python_of(PEERS[family]), Path(__file__).with_name("peer_step.py"), own]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    figures = json.loads(done.stdout.splitlines()[-1])
    seconds = figures["step_seconds"] * BATCHES
    speed = {f"{task.size_unit}_per_second": sum(each.size for each in batches) / seconds}
    return figures | speed | {"tflops": sum(map(task.flops, batches)) / seconds / 1e12}
