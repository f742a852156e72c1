"""Programs, commands and configs that were written for the release keep working. Additions are free."""

import copy
import dataclasses
import json
import os
import subprocess
import sys
from operator import attrgetter
from pathlib import Path
from typing import Literal

import pydantic
import pytest
import soundfile
import torch
import yaml
from released import interface

import halfstep

RELEASED = yaml.safe_load(Path(__file__).with_name("interface.yaml").read_text("utf-8"))
MEMBERS = {
    "Recognizer": "network vocabulary.blank sample_rate",
    "Transcript": "audio text words fields error",
    "Word": "word start end confidence",
    "Punctuator": "marks",
    "LanguageModel": "network tokenizer context",
    "Completion": "prompt text tokens log_probs stop",
    "Run": "folder model steps precision devices global_batch metrics finished",
    "Checked": "task parameters global_batch precision steps ignored problems",
    "AugmentedAudio": "samples sample_rate features",
    "ProfiledRun": "precision devices steps step_seconds flops_per_step tflops mfu peak_tflops peak_source "
    "speed loss phases top_ops modules advice metrics folder",
    "OpTime": "name module phase dtype calls seconds share flops_per_second",
    "ModuleTime": "name depth forward_seconds backward_seconds seconds share",
}
"""The attributes of what the public functions return. The snapshot has the methods."""
TEXT_MODELS = {
    "punctuation": {"encoder": {"layers": 1, "width": 16, "heads": 2, "feed_forward": 16}},
    "language": {"layers": 1, "width": 16, "heads": 2, "context": 16},
}


@pytest.mark.parametrize("part", interface.PARTS)
def test_nothing_released_is_removed_or_changed(part):
    assert RELEASED[part]
    assert list(interface.breaks(RELEASED[part], interface.PARTS[part]())) == []


def before(model, path="a", *, mode: Literal["x", "y"] = "x"): ...
def extended(model, path="a", more=1, *, mode: Literal["x", "y", "z"] = "x", beam=1): ...
def renamed(source, path="a", *, mode="x"): ...
def reordered(model, more=1, path="a", *, mode="x"): ...
def keyword_only(model, *, path="a", mode="x"): ...
def other_default(model, path="b", *, mode="x"): ...
def more_required(model, path="a", *, mode="x", beam): ...
def fewer_choices(model, path="a", *, mode: Literal["x"] = "x"): ...


@pytest.mark.parametrize(
    "after", [extended, renamed, reordered, keyword_only, other_default, more_required, fewer_choices]
)
def test_only_additions_pass_the_comparison(after):
    found = list(interface.breaks(*({"f": interface.parameters_of(each)} for each in (before, after))))
    assert bool(found) == (after is not extended)


def test_a_lost_flag_or_section_fails_the_comparison():
    commands = copy.deepcopy(RELEASED["commands"])
    del commands["halfstep generate"]["--seed"], commands["halfstep demo"]
    assert list(interface.breaks(RELEASED["commands"], commands)) == [
        "halfstep demo is gone",
        "halfstep generate: --seed is gone",
    ]


def assert_is(value, name):
    assert isinstance(value, getattr(halfstep, name))
    attrgetter(*MEMBERS[name].split())(value)


def test_what_a_recognizer_returns(trained, tones):
    assert_is(trained, "Run")
    assert_is(model := halfstep.load(trained.model, device="cpu", task="ctc"), "Recognizer")
    assert_is(halfstep.load(trained.model, device="cpu", task="pretraining"), "Recognizer")
    assert_is(transcript := model.transcribe(clip := tones / "val0.wav")[0], "Transcript")
    assert_is(transcript.words[0], "Word")
    assert model.evaluate(tones / "val.json").keys() >= {"wer", "cer", "words", "utterances"}
    log_probs = model.log_probs(clip)
    assert model.vocabulary.blank == log_probs.shape[1] - 1
    samples = torch.from_numpy(soundfile.read(clip, dtype="float32")[0])
    torch.testing.assert_close(model.network(samples), log_probs, atol=1e-3, rtol=1e-3)
    for task in TEXT_MODELS:
        with pytest.raises(halfstep.UserError):
            halfstep.load(trained.model, task=task)


@pytest.mark.slow
def test_what_check_augment_and_profile_return(tones, tmp_path):
    config, data = tones / "tiny.yaml", {"train": tones / "train.json", "val": tones / "val.json"}
    assert_is(halfstep.check(config, **data), "Checked")
    assert_is(halfstep.augment(config, audio=tones / "val0.wav"), "AugmentedAudio")
    [profiled] = halfstep.profile(config, steps=2, out=tmp_path, **data)
    assert_is(profiled, "ProfiledRun")
    assert_is(profiled.top_ops[0], "OpTime")
    assert_is(profiled.modules[0], "ModuleTime")
    # Whether there is any advice depends on the clock.
    assert all(isinstance(each, halfstep.Advice) for each in profiled.advice)
    assert {field.name for field in dataclasses.fields(halfstep.Advice)} >= {"text", "cost", "cure"}


def text_model(task, folder):
    (text := folder / "text.txt").write_text("Well, how are you? I am fine.\n" * 40)
    (config := folder / "config.yaml").write_text(json.dumps({"task": task, "model": TEXT_MODELS[task]}))
    flags = {"max_steps": 1, "batch_size": 2, "device": "cpu", "precision": "fp32", "profile_step": 0}
    run = halfstep.train(config, train=text, val=text, out=folder / "run", **flags)
    return halfstep.load(run.model, device="cpu", task=task), text


def test_what_a_punctuator_returns(tmp_path):
    model, text = text_model("punctuation", tmp_path)
    assert_is(model, "Punctuator")
    assert isinstance(model.punctuate("how are you"), str) and isinstance(model.punctuate(["how"]), list)
    assert model.evaluate(text).keys() >= {"precision", "recall", "f1", "support", "confusion", "words"}


@pytest.mark.slow
def test_what_a_language_model_returns(tmp_path):
    model, text = text_model("language", tmp_path)
    assert_is(model, "LanguageModel")
    assert_is(model.generate("how", 2), "Completion")
    assert_is(model.generate(["how"], 2)[0], "Completion")
    assert model.evaluate(text).keys() >= {"loss", "perplexity", "tokens"}


def test_the_errors_are_apart():
    assert issubclass(halfstep.UserError, Exception) and issubclass(halfstep.TrainingError, Exception)
    assert not issubclass(halfstep.TrainingError, halfstep.UserError)


# The variable is read once in a process, so each value gets a fork.
WITH_EACH_KERNEL = """
import os, sys
from halfstep import UserError, load

model, clip, *values = sys.argv[1:]
for value in values:
    if not os.fork():
        os.environ["HALFSTEP_KERNELS"] = value
        try:
            print(load(model, device="cpu").transcribe(clip)[0].text, flush=True)
        except UserError:
            print("refused", flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_the_values_of_halfstep_kernels(trained, tones):
    wide = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    built = interface.output_of("--version")
    values = ["plain", *(name for name in [*wide, "portable"] if name in built)]
    clip = tones / "val0.wav"
    done = subprocess.run(
        [sys.executable, "-c", WITH_EACH_KERNEL, trained.model, clip, *values, "unknown"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    text = halfstep.load(trained.model, device="cpu").transcribe(clip)[0].text
    assert done.stdout.splitlines() == [text] * len(values) + ["refused"], done.stderr


def test_the_documented_example_of_a_family_runs():
    from released.example_family import Layout, PackedLayout, StackConfig, StackEncoder

    with pytest.raises(pydantic.ValidationError):
        StackConfig(depth=2)
    encoder = StackEncoder(StackConfig(width=8, layers=2), 4).eval()
    torch.manual_seed(0)
    for weight in encoder.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    x, layout = torch.randn(32, 4), PackedLayout([20, 12])
    together, strided = encoder(x, layout, torch.float32)
    alone, _ = encoder(x[:20], Layout(), torch.float32)
    assert together.shape == (strided.frames, 8) == (16, 8)
    torch.testing.assert_close(together[:10], alone)
    assert encoder.flops(layout) == 2 * 16 * (4 * 8 * 5 + 2 * 8 * 8 * 9)
    encoder.train()(x, layout, torch.float32)[0].square().sum().backward()
    assert all(weight.grad.any() for weight in encoder.parameters())
