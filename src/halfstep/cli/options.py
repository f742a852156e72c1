"""Options that several commands share, and the printing of results."""

import json
from typing import Annotated, Any, Literal

from typer import Argument, Option

Config = Annotated[str, Argument(metavar="CONFIG", help="A recipe's name, a halfstep YAML or a NeMo YAML.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, a model folder or a .nemo file.")]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Overrides in the config's own keys, Hydra style."),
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
BatchSize = Annotated[int | None, Option(min=1, metavar="N", help="Utterances in a batch.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False, default=str), flush=True)
