"""The base of every group of settings."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Probability = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]


def _as_list(paths: object) -> object:
    return [] if paths is None else [paths] if isinstance(paths, str) else paths


Paths = Annotated[list[str], BeforeValidator(_as_list)]


class Section(BaseModel):
    """Unknown keys are errors, and values do not change once they are checked."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def with_value(self, key: str, value: object) -> Self:
        """A copy in which the setting with this dotted key has another value, which is not checked."""
        name, _, rest = key.partition(".")
        return self.model_copy(update={name: getattr(self, name).with_value(rest, value) if rest else value})


def check_divides(width: int, parts: int, what: str) -> None:
    if width % parts:
        raise ValueError(f"a width of {width} does not divide into {parts} {what}; change one of them")
