"""The arguments and options that several commands share."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import halfstep

Config = Annotated[str, Argument(metavar="CONFIG", help="A recipe's name, a halfstep YAML or a NeMo YAML.")]
Model = Annotated[
    str,
    Argument(
        metavar="MODEL", help="A run or model folder, a .nemo or .ckpt file, or a Hugging Face repository."
    ),
]
Tokenizer = Annotated[
    str | None,
    Option(metavar="PATH", help="The tokenizer that a .ckpt lacks: its file, its folder or a .nemo."),
]
FeatureStyle = Annotated[
    Literal["old", "new"] | None,
    Option(help="Features as NeMo computed them up to 2.4, or since. Default: the model's own."),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="Overrides in the config's own keys, Hydra style."),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Device = Annotated[Literal["cpu", "cuda"] | None, Option(help="Default: a GPU if there is one.")]
Devices = Annotated[
    int | None, Option(min=1, metavar="N", help="How many devices to use. It never changes a result.")
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "fp64"] | None,
    Option(help="auto is the fastest safe type for the device."),
]
InferencePrecision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "fp64", "int8"] | None,
    Option(
        help="auto is the fastest type that keeps the accuracy; int8 is for CPUs. Default: fp32, but "
        "transcribe uses auto for recognizers of over 500M parameters."
    ),
]
Head = Annotated[
    Literal["ctc", "transducer"] | None, Option(help="The head of a hybrid recognizer. Default: ctc.")
]
Window = Annotated[
    float | None,
    Option(metavar="SECONDS", help="The longest window of a long recording. The default suits the model."),
]
WindowContext = Annotated[
    float | None,
    Option(metavar="SECONDS", help="The audio that the encoder also sees on each side of a window."),
]
Beam = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The beam's width. 1 is greedy, the default without --lm or --boost."),
]
Lm = Annotated[
    str | None, Option(metavar="FILE", help="An n-gram language model: an ARPA file of words or of tokens.")
]
LmWeight = Annotated[float | None, Option(min=0, metavar="W", help="The weight of the language model.")]
LengthBonus = Annotated[
    float | None,
    Option(metavar="B", help="The score added for each of the language model's words or tokens."),
]
Boost = Annotated[
    str | None,
    Option(metavar="FILE", help="Phrases to favor, one on each line, with an optional weight after a tab."),
]
BoostWeight = Annotated[
    float | None, Option(min=0, metavar="W", help="The strength of boosting. Default: 1.")
]
Streaming = Annotated[
    bool, Option("--stream", help="Recognize the audio piece by piece, as if it were live.")
]
Latency = Annotated[
    float | None,
    Option(metavar="SECONDS", help="How long a stream may wait for more audio. The default suits the model."),
]
CleanUp = Annotated[bool, Option(help="Ignore case and punctuation on both sides.")]
Normalizer = Annotated[
    Literal["whisper"] | None, Option(help="Normalize English text as the Open ASR Leaderboard does.")
]
By = Annotated[
    list[str] | None, Option(metavar="FIELD", help="Also score each value of this manifest field.")
]
ErrorPage = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write the common errors and the worst clips as a page.")
]
BatchSize = Annotated[int | None, Option(min=1, metavar="N", help="Clips or texts in a batch.")]
Channel = Annotated[
    int | None, Option(min=0, metavar="N", help="The channel to use, from 0. Default: their average.")
]


def load(
    model: str, device: str | None, devices: int | None = None, precision: Any = "fp32", **others: Any
) -> Any:
    """Calls `halfstep.load` with the options that were given, so that its own defaults apply."""
    options = {"device": device, "devices": devices, **others}
    return halfstep.load(
        model, precision=precision, **{name: value for name, value in options.items() if value is not None}
    )


def print_json(value: Any) -> None:
    # Python writes NaN, which JSON does not have. Reading it back turns that into null.
    strict = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    print(json.dumps(strict, ensure_ascii=False), flush=True)


def _count(minimum: int, text: str) -> Any:
    return Annotated[int | None, Option(min=minimum, metavar="N", help=text)]


def _switch(flag: str, text: str) -> Any:
    return Annotated[bool | None, Option(flag, help=text)]


_FLAGS: dict[str, Any] = {
    "train": Annotated[
        list[str] | None,
        Option(metavar="DATA", help="A manifest or text to train on; repeat it for several."),
    ],
    "val": Annotated[
        list[str] | None,
        Option(metavar="DATA", help="A manifest or text to validate on; repeat it for several."),
    ],
    "out": Annotated[
        Path | None, Option(metavar="DIR", help="The run folder; a run in it is resumed. Default: a new one.")
    ],
    "init": Annotated[
        str | None,
        Option(metavar="MODEL", help="Start from this model's architecture, features and weights."),
    ],
    "lora": Annotated[
        int | None,
        Option(min=1, metavar="RANK", help="Freeze the model of --init, and train adapters of this rank."),
    ],
    "new_vocabulary": _switch(
        "--new-vocabulary", "Learn the vocabulary from the training text, in place of any other."
    ),
    "extend_vocabulary": _switch(
        "--extend-vocabulary", "Keep the vocabulary of --init, and add tokens for the characters it lacks."
    ),
    "tokenizer": Annotated[
        str | None,
        Option(metavar="PATH", help="A language model's tokenizer, or the one that a .ckpt in --init lacks."),
    ],
    "feature_style": FeatureStyle,
    "device": Device,
    "devices": Devices,
    "accumulate": _count(1, "Gradient accumulation: batches per optimizer step."),
    "batch_size": BatchSize,
    "sync_batchnorm": _switch("--sync-batchnorm", "Compute batch norm statistics over all devices."),
    "precision": Precision,
    "compile": _switch("--compile", "Compile the model's layers with torch.compile."),
    "max_steps": _count(1, "Optimizer steps; replaces any limit on epochs."),
    "seed": _count(0, "Seeds the weights, the data order and the augmentation."),
    "log_every": _count(1, "Steps between rows of metrics.jsonl."),
    "val_every": _count(1, "Steps between validations."),
    "profile_step": _count(0, "The step to profile; 0 for none."),
    "threads": _count(1, "Compute threads per process."),
    "workers": _count(0, "Data loader threads per process."),
}


def with_run_flags(body: Callable[..., None]) -> Callable[..., None]:
    """Adds the run flags to a command.

    `body` takes the config, the overrides, the flags as one dict, and then its own options.
    """

    def command(config: str, overrides: list[str] | None, **options: Any) -> None:
        flags = {name: options.pop(name) for name in _FLAGS}
        body(config, overrides or [], flags, **options)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    optional = {"overrides": Overrides, **_FLAGS}
    parameters = [
        inspect.Parameter("config", kind, annotation=Config),
        *(inspect.Parameter(name, kind, default=None, annotation=each) for name, each in optional.items()),
        *list(inspect.signature(body).parameters.values())[3:],
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__name__, command.__doc__ = body.__name__, body.__doc__
    return command
