"""The commands `evaluate`, `transcribe`, `punctuate` and `export`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option

import halfstep
from halfstep.cli.options import (
    BatchSize,
    Channel,
    Device,
    Devices,
    FeatureStyle,
    Json,
    Model,
    Tokenizer,
    load,
    print_json,
)
from halfstep.errors import UserError

if TYPE_CHECKING:
    from halfstep.tasks.transcript import Transcript

Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "fp64", "int8"] | None,
    Option(help="Default: fp32. auto is the fastest safe type for the device; int8 is for CPUs."),
]


def evaluate(
    model: Model,
    data: Annotated[
        list[str], Argument(metavar="DATA", help="Manifests with transcripts; text for a text model.")
    ],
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
    """Score a model: error rates for speech, F1 for punctuation, perplexity for a language model."""
    from halfstep.api.flags import split_paths

    loaded = load(model, device, devices, precision, tokenizer=tokenizer, feature_style=feature_style)
    files = split_paths(data)
    if isinstance(loaded, halfstep.Recognizer):
        scores = loaded.evaluate(files, batch_size=batch_size, channel=channel, clean_up=clean_up)
        text = loaded.describe_scores(scores, clean_up=clean_up)
    elif channel is not None or not clean_up:
        raise UserError(
            f"--channel and --no-clean-up are for speech, and {model} reads text. Leave them out."
        )
    else:
        scores = loaded.evaluate(files, batch_size=batch_size)
        text = loaded.describe_scores(scores)
    if as_json:
        print_json(scores)
    else:
        print(text)


def transcribe(
    context: Context,
    model: Model,
    audio: Annotated[list[str], Argument(metavar="AUDIO", help="Recordings, folders of them, or manifests.")],
    output_format: Annotated[
        Literal["text", "json", "srt", "vtt"],
        Option(
            "--format", help="text and json give a line for each input, in order; srt and vtt, subtitles."
        ),
    ] = "text",
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write each recording's subtitles to a file in this folder.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace subtitles that are in --out.")] = False,
    punctuation: Annotated[
        str | None, Option("--punctuate", metavar="MODEL", help="Add marks and capitals with this model.")
    ] = None,
    batch_size: BatchSize = None,
    channel: Channel = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    tokenizer: Tokenizer = None,
    feature_style: FeatureStyle = None,
) -> None:
    """Turn speech into text."""
    from halfstep.cli.subtitle_files import SubtitleFiles
    from halfstep.data.pipes import rereadable

    subtitles = None
    if output_format in ("srt", "vtt"):
        context.with_resource(rereadable(audio))
        subtitles = SubtitleFiles(audio, output_format, out and out.expanduser(), overwrite)
    elif out:
        raise UserError(
            f"--out is for subtitles. Add --format srt or vtt, or send the {output_format} to a file with >."
        )
    recognizer = load(
        model, device, devices, precision, tokenizer=tokenizer, feature_style=feature_style, task="ctc"
    )
    punctuator = punctuation and load(punctuation, device, task="punctuation")
    faults = 0
    for transcript in recognizer.iter_transcripts(audio, batch_size=batch_size, channel=channel):
        faults += transcript.error is not None
        if punctuator:
            transcript = punctuator.punctuate_transcript(transcript)
        if subtitles:
            subtitles.add(transcript)
        elif output_format == "json":
            print_json(_record(transcript))
        else:
            print(f"[failed: {transcript.audio}]" if transcript.error else transcript.text, flush=True)
    if faults:
        fate = "They have no subtitles" if subtitles else "Their lines are marked"
        raise UserError(
            f"{faults:,} of the recordings could not be transcribed. {fate}; the warnings say why."
        )


def punctuate(
    model: Model,
    file: Annotated[str, Argument(metavar="FILE", help="Text; - is standard input.")] = "-",
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Lines in a batch. With 1, each is answered as it comes.")
    ] = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
) -> None:
    """Add punctuation and capitals to text, a line out for each line in."""
    from halfstep.data.lines import STANDARD_INPUT, read_lines

    punctuator = load(model, device, devices, precision, task="punctuation")
    is_typed = file == STANDARD_INPUT and sys.stdin.isatty()
    for line in punctuator.iter_punctuated(read_lines(file), batch_size=1 if is_typed else batch_size):
        print(line, flush=True)


def export(
    model: Model,
    dest: Annotated[str, Argument(metavar="DEST", help="NAME.nemo, NAME.onnx, or a folder.")],
    tokenizer: Tokenizer = None,
    feature_style: FeatureStyle = None,
) -> None:
    """Write a model for NeMo or ONNX Runtime, or a language model as a folder for transformers."""
    print(halfstep.export(model, dest, tokenizer=tokenizer, feature_style=feature_style))


def _record(transcript: "Transcript") -> dict[str, Any]:
    record = {"audio_filepath": transcript.audio, **transcript.fields, "pred_text": transcript.text}
    record["words"] = [dataclasses.asdict(word) for word in transcript.words]
    return record | ({"pred_error": transcript.error} if transcript.error else {})
