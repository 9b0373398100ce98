"""Identifying an experiment, so that a checkpoint is never resumed by a different one."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..backend._processes import is_main_process
from ..runs._run import AbstractRun
from ..support._types import Leaf
from ._describe import Description, describe_array, describe_rest, describe_value
from ._names import outline
from ._stored import pieces
from ._table import Difference

_ROUNDING = 1e-5
_SMALLEST_NORM = 0.01
_DEEPEST_NAME = 1_024
_GOLDEN_RATIO = 1.618033988749895
_BLOCK = 2**16


@final
@dataclasses.dataclass(frozen=True)
class Identity:
    """Describes an experiment at its start. The field names are saved: do not rename them.

    Attributes:
        arrays: Every array of the run, exactly.
        settings: All else that training depends on: the rest of the run, and PBT.
        evaluate: The function that scores the records.
        sketches: A `_sketch` of each array that another processor may round differently.
    """

    arrays: Description
    settings: Description
    evaluate: Description
    sketches: dict[str, list[float] | None] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(
        run: AbstractRun,
        pbt: object,
        evaluate: object,
        *,
        arrays: bool = True,
        with_names: bool = False,
    ) -> "Identity":
        leaves = outline(run).leaves if arrays else {}
        described = {name: describe_array(x) for name, x in leaves.items() if eqx.is_array(x)}
        settings = describe_rest(run, with_names=with_names)
        settings |= describe_value(pbt, "pbt", with_names=with_names)
        scoring = describe_value(evaluate, "evaluate", with_names=with_names)
        sketches = {name: _sketch(x) for name, x in leaves.items() if _is_drawn(name, x, run)}
        return Identity(described, settings, scoring, sketches)

    @staticmethod
    def from_bytes(data: np.ndarray) -> "Identity":
        """Raises one of Python's own errors if `data` is malformed."""
        identity = Identity(**json.loads(data.tobytes()))
        for description in (identity.arrays, identity.settings, identity.evaluate):
            for name, entry in description.items():
                texts = entry if isinstance(entry, list) else [entry]
                if name.count(".") > _DEEPEST_NAME or not all(
                    isinstance(text, str) for text in texts
                ):
                    raise TypeError("A description is not text.")
        for sketch in identity.sketches.values():
            if sketch is not None and list(map(type, sketch)) != [float, float]:
                raise TypeError("A sketch is not two numbers.")
        return identity

    def to_bytes(self) -> np.ndarray:
        return np.frombuffer(json.dumps(vars(self)).encode(), np.uint8)

    def without_state(self, before: "Identity", after: "Identity") -> "Identity":
        """Drops the entries that changed from `before` to `after`, such as a global counter.

        Those are state, not settings, so a resuming call need not start with the same values.
        """

        def kept(own: Description, old: Description, new: Description) -> Description:
            return {name: x for name, x in own.items() if old.get(name) == new.get(name)}

        settings = kept(self.settings, before.settings, after.settings)
        evaluate = kept(self.evaluate, before.evaluate, after.evaluate)
        return dataclasses.replace(self, settings=settings, evaluate=evaluate)

    def has_settings_of(self, other: "Identity") -> bool:
        return not any(_differences(self.settings, other.settings))

    def differences(self, given: "Identity") -> Iterator[Difference]:
        """Where `given` is not this experiment. Its `evaluate` plays no part in training."""
        # Only the main process compares settings: another's may include its process index.
        if is_main_process():
            yield from _differences(self.settings, given.settings)
        arrays = {name: x for name, x in self.arrays.items() if not self._is_near(given, name)}
        yield from _differences(arrays, given.arrays)

    def evaluation_differences(self, given: "Identity") -> Iterator[Difference]:
        """A run that a function captures, as for its `env`, is another after each call."""
        runs = tuple(f"{k}." for k, x in self.evaluate.items() if str(x).endswith("Run"))
        envs = tuple(f"{run}env" for run in runs)
        for difference in _differences(self.evaluate, given.evaluate):
            if not difference[0].startswith(runs) or difference[0].startswith(envs):
                yield difference

    def _is_near(self, given: "Identity", name: str) -> bool:
        old = self.sketches.get(name)
        new = given.sketches.get(name)
        if old is None or new is None:
            return False
        return np.allclose(old, new, rtol=0, atol=_ROUNDING * max(old[0], _SMALLEST_NORM))


def _is_drawn(name: str, leaf: Leaf, run: AbstractRun) -> bool:
    """Whether it may hold first weights or first states, which are computed from a key."""
    if not eqx.is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return False
    is_coefficient = leaf.shape == run.population_shape
    return name.startswith("source.carry.") or (name.startswith("agent.") and not is_coefficient)


def _sketch(array: Leaf) -> list[float] | None:
    """Its norm and one projection. Rounding hardly moves them, while almost any edit does."""
    squares = 0.0
    projection = 0.0
    done = 0
    for piece in pieces(array):
        for block in np.array_split(piece.ravel(), 1 + piece.size // _BLOCK):
            if not np.isfinite(block).all():
                return None
            if block.any():
                items = block.astype(float)
                direction = np.arange(done, done + block.size) * _GOLDEN_RATIO % 2 - 1
                squares = squares + items @ items
                projection = projection + items @ direction
            done += block.size
    return [float(squares**0.5), float(projection)]


def _differences(saved: Description, given: Description) -> Iterator[Difference]:
    """Yields each change. Only shared names count, so a class can gain or lose a field."""
    for name, old in saved.items():
        if (new := given.get(name, old)) == old:
            continue
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            old, new = next((a, b) for a, b in zip(old, new) if a != b)
        yield name, str(old), str(new)


def describe_change(difference: Difference) -> str:
    return "`{}` was {}, but this run has {}".format(*difference)


def mismatch_error(path: Path, differences: list[Difference]) -> ValueError:
    # A new key or coefficient also changes the arrays derived from it, so list the root cause
    # first.
    first, *others = sorted(
        map(describe_change, differences),
        key=lambda x: (not x.startswith("`key`"), "SHA-" in x, x.startswith("`source")),
    )
    names = [other.split(" was ")[0] for other in others]
    also = f" Also different: {', '.join(names[:5])}{', and more' * (len(names) > 5)}."
    return ValueError(
        f"{path} is from another experiment: at its start {first}.{also * bool(others)} Build the "
        "run as before to resume, or give this call of `train` a folder of its own. To go on in "
        "spite of the change, train the run that `rl.load(checkpoints.latest(), run)` gives."
    )
