"""The commands `train`, `check`, `demo` and `recipes`."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import halfstep
from halfstep.cli.options import (
    BatchSize,
    Config,
    Device,
    Devices,
    FeatureStyle,
    Json,
    Overrides,
    Precision,
    Tokenizer,
    print_json,
)
from halfstep.errors import Stopped, UserError

if TYPE_CHECKING:
    from halfstep.api.flags import RunFlags

Train = Annotated[
    list[str] | None, Option(metavar="DATA", help="A training manifest; repeat it for several.")
]
Val = Annotated[
    list[str] | None, Option(metavar="DATA", help="A validation manifest; repeat it for several.")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder; a run in it is resumed. Default: a new one.")
]
Init = Annotated[
    str | None, Option(metavar="MODEL", help="Start from this model's architecture, features and weights.")
]
NewVocabulary = Annotated[
    bool | None,
    Option("--new-vocabulary", help="Learn the vocabulary from the training text, in place of any other."),
]
Accumulate = Annotated[
    int | None, Option(min=1, metavar="N", help="Batches to add up for each optimizer step.")
]
MaxSteps = Annotated[
    int | None, Option(min=1, metavar="N", help="Optimizer steps; replaces any limit on epochs.")
]
Seed = Annotated[
    int | None, Option(min=0, metavar="N", help="Of the weights, the order and the augmentation.")
]
LogEvery = Annotated[int | None, Option(min=1, metavar="N", help="Steps between rows of metrics.jsonl.")]


def _with_run_flags(body: Callable[[str, list[str], "RunFlags", bool], None]) -> Callable[..., None]:
    """Gives a command the arguments that `train` and `check` share."""

    def command(
        config: Config,
        overrides: Overrides = None,
        train: Train = None,
        val: Val = None,
        out: Out = None,
        init: Init = None,
        new_vocabulary: NewVocabulary = None,
        tokenizer: Tokenizer = None,
        feature_style: FeatureStyle = None,
        device: Device = None,
        devices: Devices = None,
        accumulate: Accumulate = None,
        batch_size: BatchSize = None,
        precision: Precision = None,
        max_steps: MaxSteps = None,
        seed: Seed = None,
        log_every: LogEvery = None,
        as_json: Json = False,
    ) -> None:
        flags: RunFlags = {
            "train": train,
            "val": val,
            "out": out,
            "init": init,
            "new_vocabulary": new_vocabulary,
            "tokenizer": tokenizer,
            "feature_style": feature_style,
            "device": device,
            "devices": devices,
            "accumulate": accumulate,
            "batch_size": batch_size,
            "precision": precision,
            "max_steps": max_steps,
            "seed": seed,
            "log_every": log_every,
        }
        body(config, overrides or [], flags, as_json)

    command.__name__, command.__doc__ = body.__name__, body.__doc__
    return command


@contextmanager
def _exiting_when_stopped() -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None


@_with_run_flags
def train(config: str, overrides: list[str], flags: "RunFlags", as_json: bool) -> None:
    """Train a model, or resume its training."""
    with _exiting_when_stopped():
        run = halfstep.train(config, overrides, **flags)
    if as_json:
        print_json(dataclasses.asdict(run))
    else:
        print(f"model: {run.model}")


@_with_run_flags
def check(config: str, overrides: list[str], flags: "RunFlags", as_json: bool) -> None:
    """Check a config and its data, or manifests, without training."""
    from halfstep.api.flags import split_paths
    from halfstep.data.audio import AUDIO_SUFFIXES
    from halfstep.data.corpus import check_manifest
    from halfstep.data.sources import is_manifest

    first = split_paths(config)[0]
    if not is_manifest(first) and Path(first).suffix.lower() not in AUDIO_SUFFIXES:
        found = dataclasses.asdict(halfstep.check(config, overrides, **flags))
    elif given := [name for name, value in flags.items() if value is not None]:
        raise UserError(f"--{given[0].replace('_', '-')} needs a config, and {first} is data. Leave it out.")
    else:
        found = check_manifest(*(path for paths in (config, *overrides) for path in split_paths(paths)))
    if as_json:
        print_json(found)
    else:
        _print_findings(found)
    if found["problems"]:
        raise UserError("\n".join(found["problems"]))


def _print_findings(found: dict[str, Any]) -> None:
    for name, value in found.items():
        label = name.replace("_", " ")
        if name == "problems" or value in (None, [], {}):
            continue
        if name == "ignored":
            print(
                "keys without effect here:",
                *(f"  {key}: {reason}" for key, reason in value.items()),
                sep="\n",
            )
        elif isinstance(value, dict):
            print(f"{label}: " + ", ".join(f"{key!r} × {count:,}" for key, count in value.items()))
        elif isinstance(value, list):
            print(*(f"{label.removesuffix('s')}: {text}" for text in value), sep="\n")
        else:
            print(f"{label}: {value:,}" if isinstance(value, int | float) else f"{label}: {value}")
    if not found["problems"]:
        print("no problems found")


def demo(out: Out = None) -> None:
    """Train a small recogniser on synthetic speech, and try it on voices that it has not heard."""
    from halfstep.api.demo import run_demo

    with _exiting_when_stopped():
        result = run_demo(out)
    scores = result.scores
    print(
        f"\nSynthetic voices that the model was not trained on: WER {scores['wer']:.1%} over "
        f"{scores['words']} words\n"
    )
    for example in result.examples:
        print(f"{Path(example.audio).name}\n   said: {example.fields['text']}\n  heard: {example.text}")
    print(f"\nTry it yourself:  halfstep transcribe {result.run.folder} {result.examples[0].audio}")


def recipes() -> None:
    """List the built-in recipes."""
    from halfstep.config.recipes import list_recipes

    summaries = list_recipes()
    for name, summary in summaries.items():
        print(f"{name:{max(map(len, summaries))}}  {summary}")
