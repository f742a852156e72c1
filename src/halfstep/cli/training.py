"""The commands `train`, `profile`, `check`, `average`, `demo` and `recipes`."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import halfstep
from halfstep.cli.options import (
    Json,
    print_json,
)
from halfstep.cli.run_flags import with_run_flags
from halfstep.errors import Stopped, UserError

if TYPE_CHECKING:
    from halfstep.api.flags import RunFlags


def _speaks() -> bool:
    """Of the processes that a launcher started, only the first does."""
    from halfstep.engine.parallel.place import launched_place

    return (place := launched_place()) is None or place.rank == 0


@contextmanager
def _exiting_when_stopped() -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        if _speaks():
            print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None


@with_run_flags
def train(config: str, overrides: list[str], flags: "RunFlags", as_json: Json = False) -> None:
    """Train a model, or resume its training."""
    with _exiting_when_stopped():
        run = halfstep.train(config, overrides, **flags)
    if not _speaks():
        return
    if as_json:
        print_json(dataclasses.asdict(run))
    else:
        print(f"model: {run.model}\nreport: {run.folder / 'report.html'}")


@with_run_flags
def profile(
    config: str,
    overrides: list[str],
    flags: "RunFlags",
    compare: Annotated[str, Option(metavar="fp32,bf16", help="Precisions to run the same batches in.")] = "",
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Steps to time. Default: three seconds' worth.")
    ] = None,
    nsight: Annotated[
        bool, Option("--nsight", help="Leave the GPU's kernels to Nsight, and mark NVTX ranges.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show where a training step's time goes, and what would speed it up."""
    from rich.console import Console

    from halfstep.observe.profile.summary import summary

    kinds = compare.split(",") if compare else []
    with _exiting_when_stopped():
        runs = halfstep.profile(config, overrides, compare=kinds, steps=steps, nsight=nsight, **flags)
    if not _speaks():
        return
    if as_json:
        print_json({"runs": [dataclasses.asdict(run) for run in runs]})
    else:
        console = Console(
            markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120
        )
        for part in summary(runs, console.width):
            console.line()
            console.print(part, soft_wrap=isinstance(part, str))


@with_run_flags
def check(config: str, overrides: list[str], flags: "RunFlags", as_json: Json = False) -> None:
    """Check a config and its data, or manifests, without training."""
    from halfstep.api.flags import split_paths
    from halfstep.data.audio import AUDIO_SUFFIXES
    from halfstep.data.corpus import check_manifest
    from halfstep.data.pipes import rereadable, stored
    from halfstep.data.sources import is_manifest

    with rereadable([first := split_paths(config)[0]]):
        if not is_manifest(first) and Path(first).suffix.lower() not in AUDIO_SUFFIXES:
            found = dataclasses.asdict(halfstep.check(stored(config), overrides, **flags))
        elif given := [name for name, value in flags.items() if value is not None]:
            raise UserError(
                f"--{given[0].replace('_', '-')} needs a config, and {first} is data. Leave it out."
            )
        else:
            found = check_manifest(*split_paths([config, *overrides]))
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


def average(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL", help="Checkpoints or model folders, or a run for its best ones."),
    ],
    dest: Annotated[str, Argument(metavar="DEST", help="The model folder to write.")],
) -> None:
    """Average the weights of several checkpoints."""
    print(halfstep.average(models, dest))


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder in runs/demo.")] = None,
) -> None:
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
