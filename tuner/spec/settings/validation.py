"""The base of every block of settings, and pydantic's errors as messages that give the fix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from tuner.errors import suggest
from tuner.record.values import KeyPath
from tuner.spec.files.scalars import without_quotes


class Block(BaseModel):
    """A block of settings. Its keys are fixed, and its values are not converted between types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _accept_quoted_values(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Reads `"1"` as 1 and `"true"` as true, but only for a setting that does not take that text."""
        try:
            return validate(value)
        except ValidationError:
            if not isinstance(value, str):
                raise
            return validate(without_quotes(value))


B = TypeVar("B", bound=BaseModel)
_EXAMPLES = {
    "objective": "objective: {metric: accuracy, mode: max}",
    "metric": "metric: accuracy",
    "mode": "mode: max",
    "length": "length: 20 epochs",
}


def _keys_of(model: Any, path: KeyPath) -> list[str]:
    """Returns the keys of the block at a path inside a model."""
    for key in path:
        if isinstance(key, int):  # an index into a list of blocks
            continue
        annotation = model.model_fields[key].annotation
        model = next(kind for kind in (annotation, *get_args(annotation)) if hasattr(kind, "model_fields"))
    return list(model.model_fields)


def _message_for(error: Mapping[str, Any], model: type[BaseModel]) -> str:
    """Turns one of pydantic's errors into a message that says what is wrong and how to fix it."""
    path = error["loc"]
    kind = error["type"]
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(path[-1]), _keys_of(model, path[:-1]))}"
    if kind == "missing":
        return f"this key is required. Add it, like `{_EXAMPLES.get(str(path[-1]), path[-1])}`."
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "model_type":
        expected = f"expected a mapping of {', '.join(_keys_of(model, path))}"
        if path == ("environment",):  # its input may hold secrets
            return f"{expected}."
        return f"{expected}; got {error['input']!r:.80}."
    return f"{error['msg'].replace('Input should be', 'expected')}, got {error['input']!r:.80}."


def validated(model: type[B], data: Any) -> tuple[B | None, list[tuple[KeyPath, str]]]:
    """Validates data as a block of settings.

    Returns:
        The block and an empty list, or else None and the path and message of each error.
    """
    try:
        return model.model_validate(data), []
    except ValidationError as failure:
        return None, [(error["loc"], _message_for(error, model)) for error in failure.errors()]
