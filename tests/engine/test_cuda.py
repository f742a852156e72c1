"""A GPU gives what the CPU gives."""

import pytest
import torch
from helpers import metric_rows, relative_error

import halfstep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Without dropout, which each device draws in its own way.
MODELS = {
    "jasper": ["model.encoder.blocks.1.dropout=0", "optimizer.name=novograd"],
    "conformer": [
        "~model.encoder",
        "model.encoder={kind: conformer, layers: 2, width: 32, kernel: 5, dropout: 0, input_dropout: 0}",
        "optimizer.lr=0.002",
    ],
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_training_follows_the_cpu(train, model, precision):
    on_cpu = train(*MODELS[model], out="cpu")
    on_gpu = train(*MODELS[model], device="cuda", precision=precision)
    expected = [row["loss"] for row in metric_rows(on_cpu.folder)]
    assert [row["loss"] for row in metric_rows(on_gpu.folder)] == pytest.approx(expected, rel=0.05)
    assert train(*MODELS[model], device="cuda", precision=precision, max_steps=10).steps == 10


def test_transcription_equals_the_cpus(trained, tones):
    on_cpu, on_gpu = (halfstep.load(trained.model, device=device) for device in ("cpu", "cuda"))
    assert relative_error(on_gpu.log_probs(tones / "val0.wav"), on_cpu.log_probs(tones / "val0.wav")) < 1e-2
    assert on_gpu.evaluate(tones / "val.json") == on_cpu.evaluate(tones / "val.json")
