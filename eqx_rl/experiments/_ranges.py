"""The ranges that `tune` searches, and their forms in Optuna."""

import abc
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeAlias, final

import numpy as np

from ..files._names import spell
from ..support._arguments import INT32_MAX, as_count
from ..support._types import Count

Parameter: TypeAlias = bool | int | float | str | None
"""A value as Optuna stores it."""


class AbstractRange(abc.ABC):
    """The values that one setting may take."""

    @abc.abstractmethod
    def _distribution(self, distributions: ModuleType) -> Any:
        """The same range as an object of `optuna.distributions`."""

    @abc.abstractmethod
    def _extremes(self) -> list[Parameter]:
        """The parameters that `make` is likeliest to refuse."""

    def _value(self, parameter: Parameter) -> Any:
        """What `make` is given for a parameter that Optuna has drawn."""
        return parameter


@final
@dataclasses.dataclass(frozen=True)
class Uniform(AbstractRange):
    """For `tune`: any number from `low` to `high`."""

    low: float | int
    high: float | int

    def __post_init__(self) -> None:
        _check_bounds("Uniform", self.low, self.high)

    def _distribution(self, distributions: ModuleType) -> Any:
        return distributions.FloatDistribution(*self._extremes())

    def _extremes(self) -> list[Parameter]:
        return [float(self.low), float(self.high)]


@final
@dataclasses.dataclass(frozen=True)
class LogUniform(AbstractRange):
    """For `tune`: any number from `low` to `high`, searched evenly in its logarithm."""

    low: float | int
    high: float | int

    def __post_init__(self) -> None:
        _check_bounds("LogUniform", self.low, self.high)
        if self.low <= 0:
            raise ValueError(
                f"`LogUniform` needs positive bounds, but `low` is {self.low}. Raise it to a "
                "number too small to matter, or use `rl.Uniform`."
            )

    def _distribution(self, distributions: ModuleType) -> Any:
        return distributions.FloatDistribution(*self._extremes(), log=True)

    def _extremes(self) -> list[Parameter]:
        return [float(self.low), float(self.high)]


@final
@dataclasses.dataclass(frozen=True)
class Integers(AbstractRange):
    """For `tune`: the whole numbers from `low` to `high`, both included.

    With `log`, they are searched evenly in their logarithm. Each value of a size needs a
    compilation of its own, so give sizes as a `Choice` of a few.
    """

    low: Count
    high: Count
    log: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        minimum = 1 if self.log else -INT32_MAX
        low = as_count(self.low, "low", minimum)
        high = as_count(self.high, "high", minimum)
        _check_bounds("Integers", low, high)

    def _distribution(self, distributions: ModuleType) -> Any:
        return distributions.IntDistribution(*self._extremes(), log=self.log)

    def _extremes(self) -> list[Parameter]:
        return [int(self.low), int(self.high)]


@final
class Choice(AbstractRange):
    """For `tune`: one of some values, which may be numbers, sizes, switches or functions.

    Args:
        values: A list of them, or a dict by name. Optuna stores only numbers and text, so the
            study shows any other value by its name.

    Example:
        ```python
        ranges = {"hidden": rl.Choice([(64,), (256, 256)]), "optimizer": rl.Choice([optax.adam])}
        ```
    """

    def __init__(self, values: Iterable[Any] | Mapping[str, Any]):
        if isinstance(values, Mapping):
            named = [(str(name), value) for name, value in values.items()]
        elif isinstance(values, Iterable) and not isinstance(values, str | set | frozenset):
            listed = [_as_python(value) for value in values]
            named = [(_name_of(value), value) for value in listed]
        else:
            raise TypeError(f"`Choice` takes a list of values, or a dict by name. Got {values!r}.")
        self._values = dict(named)
        if not named:
            raise ValueError("`Choice` needs at least one value.")
        if len(self._values) < len(named):
            raise ValueError(
                f"The values of this `Choice` cannot be told apart: {[name for name, _ in named]}. "
                "Drop those that are there twice, or give a dict of them by name."
            )

    def __repr__(self) -> str:
        return f"Choice({list(self._values)})"

    def _distribution(self, distributions: ModuleType) -> Any:
        return distributions.CategoricalDistribution(self._extremes())

    def _extremes(self) -> list[Parameter]:
        return list(self._values)

    def _value(self, parameter: Parameter) -> Any:
        return self._values[parameter]


def _as_python(value: Any) -> Any:
    """The numbers in a NumPy or JAX array, as Python's."""
    if getattr(value, "shape", None) == ():
        return np.asarray(value).item()
    return value


def _name_of(value: Any) -> Parameter:
    if isinstance(value, Parameter):
        return value
    return getattr(value, "__name__", None) or spell(value)


def _check_bounds(kind: str, low: Any, high: Any) -> None:
    bounds = _as_python(low), _as_python(high)
    are_finite = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in bounds)
    if not are_finite or low > high:
        raise ValueError(f"`{kind}` needs finite bounds with `low <= high`, got {low} and {high}.")
