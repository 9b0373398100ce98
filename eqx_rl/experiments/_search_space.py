"""Which trials can share a population, and building their runs."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, final

import equinox as eqx
import numpy as np
from jaxtyping import Array

from ..runs._run import AbstractRun
from ..support._tree import describe, to_jax_dtype
from ..support._types import Key
from ..tuning._blocks import Maker, build, check_is_one_run
from ._ranges import AbstractRange, Parameter

Parameters: TypeAlias = dict[str, Parameter]
Group: TypeAlias = tuple[tuple[str, Parameter], ...]
"""The parameters that set shapes or code. Trials that agree in them train together."""


@final
class SearchSpace:
    """`make` and its ranges. It tries the ends of each range, so that a bad one fails early.

    Attributes:
        ranges: By the name of the setting.
        examples: Parameters that, between them, hold every bound and every choice.
        shapes: The shapes of the run of each example.
    """

    def __init__(self, make: Maker, ranges: Mapping[str, AbstractRange], key: Key):
        self.ranges = _checked(ranges)
        self._make = make
        self._key = key
        self._makers: dict[Group, Maker] = {}
        extremes = {name: x._extremes() for name, x in self.ranges.items()}
        self.examples: list[Parameters] = [
            {name: values[min(i, len(values) - 1)] for name, values in extremes.items()}
            for i in range(max(map(len, extremes.values())))
        ]
        self.shapes = [self._shapes_of(x) for x in self.examples]
        self._refusals: dict[Group, str | None] = {}
        self._dtypes = self._array_settings()

    def settings(self, parameters: Parameters) -> dict[str, Any]:
        """The keywords for `make`."""
        return {name: x._value(parameters[name]) for name, x in self.ranges.items()}

    def lone_run(self, parameters: Parameters) -> AbstractRun:
        try:
            run = self._make(key=self._key, **self.settings(parameters))
        except Exception as error:
            error.add_note(_note(parameters))
            raise
        return check_is_one_run(run, "`make`")

    def refusal(self, parameters: Parameters) -> str | None:
        """Why `make` refuses these sizes, if it does: minibatches may not divide a rollout."""
        group = self.group(parameters)
        if group and group not in self._refusals:
            try:
                self._shapes_of(self.examples[0] | dict(group))
                self._refusals[group] = None
            except ValueError as error:
                self._refusals[group] = str(error)
        return self._refusals.get(group)

    def group(self, parameters: Parameters) -> Group:
        return tuple((name, parameters[name]) for name in self.ranges if name not in self._dtypes)

    def population(self, members: Sequence[Parameters], keys: Array) -> AbstractRun:
        """The runs of trials of one group."""
        group = self.group(members[0])
        if group not in self._makers:  # `jit` knows a function by its identity.
            fixed = {name: self.ranges[name]._value(parameter) for name, parameter in group}
            self._makers[group] = functools.partial(self._make, **fixed)
        settings = [self.settings(parameters) for parameters in members]
        arrays = {
            name: np.array([x[name] for x in settings], dtype)
            for name, dtype in self._dtypes.items()
        }
        try:
            return build(self._makers[group], keys, arrays)
        except Exception as error:
            error.add_note(_note(dict(group)))
            raise

    def _shapes_of(self, parameters: Parameters) -> AbstractRun:
        return eqx.filter_eval_shape(lambda: self.lone_run(parameters))

    def _array_settings(self) -> dict[str, np.dtype]:
        """The dtypes of the settings that `make` accepts traced, so that members may differ."""
        dtypes = {}
        for name, x in self.ranges.items():
            values = [x._value(parameter) for parameter in x._extremes()]
            if all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
                dtypes[name] = to_jax_dtype(values, f"The setting `{name}`").dtype
        if self._can_trace(dtypes):
            return dtypes
        return {name: dtype for name, dtype in dtypes.items() if self._can_trace({name: dtype})}

    def _can_trace(self, dtypes: dict[str, np.dtype]) -> bool:
        settings = self.settings(self.examples[0])
        arrays = {name: np.array(settings[name], dtype) for name, dtype in dtypes.items()}
        try:
            eqx.filter_eval_shape(lambda x: self._make(key=self._key, **settings | x), arrays)
        except Exception:  # A user's function may raise anything for a traced number.
            return False
        return True


def _note(parameters: Parameters) -> str:
    return f"`make` was given {parameters}. It must accept the bounds and choices of the ranges."


def _checked(ranges: Mapping[str, AbstractRange]) -> dict[str, AbstractRange]:
    if not isinstance(ranges, Mapping) or not ranges or "key" in ranges:
        raise TypeError(
            '`ranges` must be a dict such as `{"learning_rate": rl.LogUniform(1e-5, 1e-1)}`, with '
            f"at least one name and without `key`. Got {describe(ranges)}."
        )
    for name, value in ranges.items():
        if not isinstance(name, str) or not isinstance(value, AbstractRange):
            raise TypeError(
                f"The range of `{name}` is {describe(value)}. Give `rl.Uniform(low, high)`, "
                "`rl.LogUniform(low, high)`, `rl.Integers(low, high)` or `rl.Choice(values)`."
            )
    return dict(sorted(ranges.items()))  # The order in which they are written changes nothing.
