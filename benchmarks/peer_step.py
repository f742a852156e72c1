"""Times the training steps of a model in NeMo or transformers. Run by step_speed.py, in the peer's Python."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Loss = Callable[[dict[str, Any]], torch.Tensor]


def nemo_model(folder: Path) -> tuple[torch.nn.Module, Loss]:
    from nemo.collections.asr.models import ASRModel

    model = ASRModel.restore_from(str(folder / "model.nemo"), map_location="cpu")

    def loss(batch: dict[str, Any]) -> torch.Tensor:
        out, frames, *_ = model(input_signal=batch["waves"], input_signal_length=batch["samples"])
        labels = {"targets": batch["tokens"], "target_lengths": batch["counts"], "input_lengths": frames}
        if not hasattr(model, "joint"):
            return model.loss(log_probs=out, **labels)
        predictions = model.decoder(targets=batch["tokens"], target_length=batch["counts"])[0]
        return model.loss(log_probs=model.joint(encoder_outputs=out, decoder_outputs=predictions), **labels)

    return model, loss


def transformers_model(job: dict[str, Any]) -> tuple[torch.nn.Module, Loss]:
    import transformers

    config = transformers.AutoConfig.for_model(**job["config"])
    model = getattr(transformers, job["class"]).from_config(config)
    return model, lambda batch: model(**batch).loss


def main(folder: Path) -> None:
    job = torch.load(folder / "job.pt")
    device, dtype = torch.device(job["device"]), job["dtype"]
    model, loss = transformers_model(job) if "class" in job else nemo_model(folder)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=0.0, fused=True)
    torch.set_float32_matmul_precision("high")
    rounds = []
    for _ in range(3):  # the first is a warm-up
        started = time.perf_counter()
        for batch in job["batches"]:
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                value = loss({name: each.to(device) for name, each in batch.items()})
            value.backward()
            optimizer.step()
        if not value.isfinite().item():
            raise FloatingPointError("the loss is not finite")
        rounds.append((time.perf_counter() - started) / len(job["batches"]))
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    print(json.dumps({"step_seconds": sum(rounds[1:]) / 2, "peak_memory_bytes": peak}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
