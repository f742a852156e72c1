"""Each model family at a realistic size and at a tiny one, with synthetic data: noise and random words."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import yaml

RATE = 16000


@dataclass(frozen=True)
class Family:
    title: str
    data: str
    """The data is `speech`, `prose` or `characters`."""
    recipe: str | None
    full: list[str]
    """These override the recipe, or else the defaults of `tiny`'s task, for one micro-batch per step."""
    tiny: str


_SPEECH = """
task: ctc
data: {train: {batch_size: 4}}
augment: {masks: {freq_masks: 1, freq_width: 3, time_masks: 1, time_width: 0.1}}
"""
_EXTRACTOR = "{layers: [{channels: 16, kernel: 40, stride: 40}, {channels: 16, kernel: 10, stride: 8}]}"
_WAV2VEC2 = f"""{{kind: wav2vec2, extractor: {_EXTRACTOR}, layers: 1, width: 16, heads: 2, feed_forward: 24,
  position_kernel: 8, position_groups: 2, input_dropout: 0, position_dropout: 0, dropout: 0,
  attention_dropout: 0}}"""
_GPT = "task: language\ndefault_tokenizer: characters\ndata: {train: {batch_size: 2}}\n"
_ONE_BATCH = ["~data.train.global_batch"]

# The tiny ones have no dropout, whose masks differ between devices.
FAMILIES = {
    "quartznet": Family(
        "QuartzNet 15x5, 32 clips",
        "speech",
        "librispeech-quartznet",
        _ONE_BATCH,
        _SPEECH
        + """
model:
  features: {mels: 16}
  encoder:
    blocks:
      - {channels: 16, kernel: 5, stride: 2}
      - {channels: 16, kernel: 33, separable: true, residual: input, squeeze_excite: 4}
optimizer: {name: novograd, lr: 0.01}
""",
    ),
    "jasper": Family(
        "Jasper 10x5, 16 clips",
        "speech",
        "librispeech-jasper",
        [*_ONE_BATCH, "data.train.batch_size=16"],
        _SPEECH
        + """
model:
  features: {mels: 16}
  encoder: {norm: group, norm_groups: 4, blocks: [{channels: 16, kernel: 5, stride: 2, residual: dense}]}
optimizer: {name: sgd, lr: 0.001, momentum: 0.9}
""",
    ),
    "conformer": Family(
        "Conformer-CTC Large, 16 clips",
        "speech",
        "librispeech-conformer",
        _ONE_BATCH,
        _SPEECH
        + """
model:
  features: {mels: 16}
  encoder: {kind: conformer, layers: 1, width: 24, heads: 2, kernel: 5, dropout: 0, input_dropout: 0}
""",
    ),
    "transducer": Family(
        "FastConformer TDT Large, 16 clips",
        "speech",
        None,
        [
            "model.encoder={kind: conformer, layers: 17, width: 512, heads: 8, kernel: 9}",
            "model.encoder.attention_dropout=0.1",
            "model.encoder.subsampling={factor: 8, channels: 256, separable: true}",
            "model.transducer={durations: [0, 1, 2, 3, 4], joint_dropout: 0.2}",
            "vocabulary={kind: sentencepiece, size: 1024}",
            "data.train.batch_size=16",
        ],
        _SPEECH
        + """
model:
  features: {mels: 16}
  encoder: {kind: conformer, layers: 1, width: 16, heads: 2, kernel: 3, dropout: 0, input_dropout: 0,
            subsampling: {factor: 8, channels: 8, separable: true}}
  transducer: {durations: [0, 1, 2], predictor_width: 16, joint_width: 16, predictor_dropout: 0,
               joint_dropout: 0}
""",
    ),
    "wav2vec2": Family(
        "wav2vec 2.0 Base with CTC, 8 clips",
        "speech",
        None,
        [
            "model.encoder={kind: wav2vec2}",
            "data.train.batch_size=8",
            "augment.masks={time_masks: 5, time_width: 0.05}",
        ],
        _SPEECH + f"model:\n encoder: {_WAV2VEC2}",
    ),
    "pretraining": Family(
        "wav2vec 2.0 Base pre-training, 87 s",
        "speech",
        "wav2vec2-base",
        ["~data.train.global_batch_seconds", "~data.hold_out", "model.encoder.layer_drop=0"],
        f"""
task: pretraining
model:
 encoder: {_WAV2VEC2}
 quantizer: {{groups: 2, codes: 8, width: 8}}
 final_width: 8
 target_dropout: 0
objective: {{time_masks: {{share: 0.5, length: 3}}, negatives: {{same_clip: 5, codebook: 1}}}}
data: {{train: {{batch_size: 4}}}}
""",
    ),
    "punctuation": Family(
        "BERT-base punctuation, 8,192 tokens",
        "prose",
        None,
        ["data.train.batch_tokens=8192"],
        """
task: punctuation
model:
  encoder: {layers: 1, width: 16, heads: 2, feed_forward: 24, vocabulary_size: 300, positions: 32,
            dropout: 0, attention_dropout: 0}
  mark_head: {dropout: 0}
  case_head: {dropout: 0}
windows: {tokens: 32}
data: {train: {batch_tokens: 128}}
""",
    ),
    "gpt": Family(
        "GPT-2 small, 8 × 1,024 tokens",
        "characters",
        None,
        ["default_tokenizer=characters", "model={dropout: 0.1, attention_dropout: 0.1}"],
        _GPT + "model: {layers: 2, width: 16, heads: 2, context: 16}",
    ),
    "rotary-gpt": Family(
        "The same with rotary, RMSNorm, SwiGLU, 4 groups",
        "characters",
        None,
        [
            "default_tokenizer=characters",
            "model={positions: rotary, norm: rms, activation: swiglu, feed_forward: 2048, groups: 4}",
            "model.bias=false",
        ],
        _GPT
        + """
model: {layers: 2, width: 32, heads: 4, groups: 2, context: 16, positions: rotary, norm: rms,
        activation: swiglu, bias: false}
""",
    ),
}


def request(name: str, folder: Path, *, is_tiny: bool) -> tuple[str, list[str], dict[str, Any]]:
    """Returns the config, overrides and flags for `halfstep.train`. It writes the data to `folder` once."""
    family, size = FAMILIES[name], "tiny" if is_tiny else "full"
    suffix, write = _WRITERS[family.data]
    if not (data := folder / f"{family.data}-{size}{suffix}").exists():
        write(data, is_tiny, np.random.default_rng(0))
    config = folder / f"{name}-{size}.yaml"
    config.write_text(family.tiny if is_tiny else f"task: {yaml.safe_load(family.tiny)['task']}")
    source = config if is_tiny or not family.recipe else family.recipe
    overrides = ["output.tensorboard=false", *([] if is_tiny else family.full)]
    return str(source), overrides, {"train": data, "max_steps": 2 if is_tiny else 100}


def _words(count: int, rng: np.random.Generator, letters: str = "etaoinshrdlucmfw") -> list[str]:
    return ["".join(letters[n] for n in rng.integers(len(letters), size=2 + n % 5)) for n in range(count)]


def _write_speech(path: Path, is_tiny: bool, rng: np.random.Generator) -> None:
    """Writes clips of LibriSpeech's lengths: most are 12 to 16.6 s long, and a quarter are shorter."""
    if is_tiny:
        durations = rng.uniform(0.3, 0.9, 8)
    else:
        durations = np.where(rng.random(256) < 0.75, rng.uniform(12, 16.6, 256), rng.uniform(2, 12, 256))
    time = np.arange(int((durations.max() + 1) * RATE)) / RATE
    wave = rng.normal(0, 0.1, len(time)) * (1.2 + np.sin(20 * time))
    soundfile.write(sound := path.with_suffix(".wav"), wave, RATE)
    words = _words(500, rng)[:: 5 if is_tiny else 1]
    with path.open("w") as manifest:
        for seconds in durations.round(2).tolist():
            text = " ".join(rng.choice(words, int(2.7 * seconds) + 1))
            clip = {"audio_filepath": sound.name, "offset": round(rng.random(), 2), "duration": seconds}
            print(json.dumps(clip | {"text": text}), file=manifest)


def _write_prose(path: Path, is_tiny: bool, rng: np.random.Generator) -> None:
    words, lines = np.array(_words(30 if is_tiny else 2000, rng)), []
    for _ in range(30 if is_tiny else 4000):
        clauses = (" ".join(rng.choice(words, rng.integers(2, 12))) for _ in range(rng.integers(1, 4)))
        lines.append(", ".join(clauses).capitalize() + rng.choice([".", "?"]))
    path.write_text("\n".join(lines) + "\n")


def _write_characters(path: Path, is_tiny: bool, rng: np.random.Generator) -> None:
    """Writes as many distinct characters as GPT-2 has tokens, so that no tokenizer has to be downloaded."""
    ideographs = np.r_[0x4E00:0xA000, 0x20000:0x2A000][:50255]
    codes = rng.integers(97, 123, 2000) if is_tiny else rng.permutation(ideographs.repeat(4))
    path.write_text("".join(map(chr, codes)), encoding="utf-8")


_WRITERS = {
    "speech": (".json", _write_speech),
    "prose": (".txt", _write_prose),
    "characters": (".txt", _write_characters),
}
