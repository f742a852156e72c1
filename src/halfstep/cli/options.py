"""Options that several commands share, the loading of a model by them, and the printing of results."""

import json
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
BatchSize = Annotated[int | None, Option(min=1, metavar="N", help="Clips or texts in a batch.")]
Channel = Annotated[
    int | None, Option(min=0, metavar="N", help="The channel to use, from 0. Default: their average.")
]


def load(
    model: str, device: str | None, devices: int | None = None, precision: str | None = None, **others: Any
) -> Any:
    """`halfstep.load`, with its own default for each option that was not given."""
    options = {"device": device, "devices": devices, "precision": precision, **others}
    return halfstep.load(model, **{name: value for name, value in options.items() if value is not None})


def print_json(value: Any) -> None:
    # Python writes NaN, which JSON does not have. Reading it back turns that into null.
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    print(json.dumps(plain, ensure_ascii=False), flush=True)
