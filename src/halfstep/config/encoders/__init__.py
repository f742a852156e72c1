"""The settings of each family of speech encoders. `KIND.py` here goes with `KIND.py` in `models`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from halfstep.config.section import Section


class EncoderConfig(Section):
    if TYPE_CHECKING:
        kind: str
        """Each family declares it, as `Literal["KIND"] = "KIND"`."""

    def check_widths(self, inputs: int) -> None:
        """Raises ValueError unless the encoder can take frames of this width."""


def families() -> dict[str, type[EncoderConfig]]:
    """One for each file of this folder. A user's `kind` only ever chooses among these."""
    return {file.name: _config_in(file.name) for file in pkgutil.iter_modules(__path__)}


def _config_in(kind: str) -> type[EncoderConfig]:
    module = importlib.import_module(f"{__name__}.{kind}")
    for each in vars(module).values():
        is_config = isinstance(each, type) and issubclass(each, EncoderConfig)
        if is_config and "kind" in each.model_fields and each.model_fields["kind"].default == kind:
            return each
    raise TypeError(f'{module.__file__} needs an EncoderConfig with `kind: Literal["{kind}"] = "{kind}"`')
