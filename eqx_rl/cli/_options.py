"""The options of a preset, read from its signature. Text is only ever converted to a type."""

import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, SupportsInt, final

import click
import jax

from .. import presets
from ..support._types import Activation

Preset = Callable[..., Any]
PRESETS: dict[str, Preset] = dict(inspect.getmembers(presets, inspect.isfunction))
# These name no keywords of their own, and pass all on to another preset.
_TAKES_KEYWORDS_OF = {
    "crossq": "xqc",
    "droq": "sac",
    "ppo_minatar": "ppo",
    "ppo_mujoco": "ppo",
    "pqn_minatar": "pqn",
    "redq": "sac",
}
_ACTIVATIONS = "elu", "gelu", "leaky_relu", "mish", "relu", "silu", "tanh"
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def keywords_of(name: str) -> dict[str, Any]:
    """The annotations of a preset's keywords, and of those that it passes on to its agent."""
    preset = PRESETS[name]
    agent = typing.get_args(inspect.signature(preset).return_annotation)[0]
    keywords = {}
    for function in (preset, PRESETS[_TAKES_KEYWORDS_OF.get(name, name)], agent.__init__):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.KEYWORD_ONLY and parameter.name != "key":
                keywords.setdefault(parameter.name, parameter.annotation)
    return keywords


def options_of(name: str) -> list[click.Option]:
    """One for each keyword that text can give. Others, such as an `encoder`, need Python."""
    options = []
    for keyword, annotation in keywords_of(name).items():
        flag = "--" + keyword.rstrip("_").replace("_", "-")
        kinds = _kinds_of(annotation)
        if kinds and keyword != "steps":  # A recipe's `steps` are those of the command.
            options.append(_option(flag, keyword, kinds, _admits_none(annotation)))
    return options


def as_keyword(name: str, value: Any) -> Any:
    """An option's value, which JSON can hold, as its preset takes it."""
    if name == "activation":
        return getattr(jax.nn, value)
    if isinstance(value, list):
        return tuple(value)
    return value


def _option(flag: str, keyword: str, kinds: list[str], admits_none: bool) -> click.Option:
    value = Value(kinds + ["none"] * admits_none)
    if "true|false" in kinds:  # Alone, the flag means `true`.
        return click.Option([flag, keyword], type=value, is_flag=False, flag_value="true")
    return click.Option([flag, keyword], type=value)


def _members(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)
    return (annotation,)


def _admits_none(annotation: Any) -> bool:
    return type(None) in _members(annotation)


def _kinds_of(annotation: Any) -> list[str]:
    members = _members(annotation)
    if annotation == Activation:
        return ["|".join(_ACTIVATIONS)]
    if float in members:
        return ["number"]
    if Iterable[SupportsInt] in members:
        return ["integers"]
    if SupportsInt in members:
        return ["integer"]
    return ["true|false"] * (bool in members) + ["text"] * (str in members)


@final
class Value(click.ParamType):
    """Converts text to the first of some kinds that it fits."""

    name = "value"

    def __init__(self, kinds: list[str]):
        # Any text is text, so that kind is tried last.
        self._kinds = sorted(kinds, key=lambda kind: kind == "text")

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self._kinds).replace("integers", "integer,...").upper()

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        for kind in self._kinds:
            try:
                return _parse(value.strip(), kind)
            except (KeyError, ValueError):
                continue
        expected = " or ".join(self._kinds).replace("integers", "integers such as 64,64")
        self.fail(f"got {value!r}, but expected: {expected}.", param, ctx)


def _parse(text: str, kind: str) -> Any:
    if kind == "number":
        return _finite(text)
    if kind == "integer":
        return _whole(text)
    if kind == "integers":
        return [_whole(part) for part in text.split(",")]
    if kind == "true|false":
        return _TRUTHS[text.lower()]
    if kind == "none":
        return {"none": None}[text.lower()]
    if kind == "text":
        return text
    return {name: name for name in kind.split("|")}[text.lower()]


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def _whole(text: str) -> int:
    """Takes `1e5` and `100_000` too."""
    number = _finite(text)
    if not number.is_integer() or abs(number) > 2**53:
        raise ValueError(text)
    return int(number)
