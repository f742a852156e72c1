"""The commands `evaluate`, `transcribe` and `export`."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import halfstep
from halfstep.cli.options import (
    BatchSize,
    Channel,
    Device,
    Devices,
    FeatureStyle,
    Json,
    Model,
    Precision,
    Tokenizer,
    print_json,
)
from halfstep.errors import UserError

if TYPE_CHECKING:
    from halfstep.tasks.recognizer import Transcript


def evaluate(
    model: Model,
    data: Annotated[list[str], Argument(metavar="DATA...", help="Manifests with transcripts.")],
    batch_size: BatchSize = None,
    channel: Channel = None,
    clean_up: Annotated[bool, Option(help="Ignore case and punctuation on both sides.")] = True,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    tokenizer: Tokenizer = None,
    feature_style: FeatureStyle = None,
    as_json: Json = False,
) -> None:
    """Measure a model's word and character error rates."""
    from halfstep.api.flags import split_paths

    recognizer = halfstep.load(
        model,
        device=device or "auto",
        precision=precision or "fp32",
        tokenizer=tokenizer,
        feature_style=feature_style,
    )
    manifests = [path for paths in data for path in split_paths(paths)]
    scores = recognizer.evaluate(manifests, batch_size=batch_size, channel=channel, clean_up=clean_up)
    if as_json:
        print_json(scores)
    else:
        how = "case and punctuation ignored" if clean_up else "text compared as written"
        amount = f"{scores['words']:,} words in {scores['utterances']:,} utterances"
        print(f"WER {scores['wer']:.2%}  CER {scores['cer']:.2%}  ({amount}; {how})")


def transcribe(
    model: Model,
    audio: Annotated[
        list[str], Argument(metavar="AUDIO...", help="Recordings, folders of them, or manifests.")
    ],
    output_format: Annotated[
        Literal["text", "json"], Option("--format", help="Either way, one line for each recording, in order.")
    ] = "text",
    batch_size: BatchSize = None,
    channel: Channel = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    tokenizer: Tokenizer = None,
    feature_style: FeatureStyle = None,
) -> None:
    """Turn speech into text."""
    from halfstep import messages

    recognizer = halfstep.load(
        model,
        device=device or "auto",
        precision=precision or "fp32",
        tokenizer=tokenizer,
        feature_style=feature_style,
    )
    faults = 0
    # Results that appear on the terminal show the progress themselves, and a bar would run into them.
    messages.show_bars = not sys.stdout.isatty()
    for transcript in recognizer.iter_transcripts(audio, batch_size=batch_size, channel=channel):
        faults += transcript.error is not None
        if output_format == "json":
            print_json(_record(transcript))
        else:
            print(f"[failed: {transcript.audio}]" if transcript.error else transcript.text, flush=True)
    if faults:
        raise UserError(
            f"{faults:,} of the recordings could not be transcribed. Their lines are marked; the warnings "
            "say why."
        )


def export(
    model: Model,
    dest: Annotated[str, Argument(metavar="DEST", help="The file to write, NAME.nemo.")],
    tokenizer: Tokenizer = None,
    feature_style: FeatureStyle = None,
) -> None:
    """Write a model as a .nemo file."""
    print(halfstep.export(model, dest, tokenizer=tokenizer, feature_style=feature_style))


def _record(transcript: "Transcript") -> dict[str, Any]:
    record = {"audio_filepath": transcript.audio, **transcript.fields, "pred_text": transcript.text}
    record["words"] = [dataclasses.asdict(word) for word in transcript.words]
    return record | ({"pred_error": transcript.error} if transcript.error else {})
