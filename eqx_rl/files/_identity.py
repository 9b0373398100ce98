"""What tells one experiment from another, so that a checkpoint resumes only its own."""

import dataclasses
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, final

import equinox as eqx
import numpy as np

from ..core._processes import is_main_process
from ..core._types import Tree
from ._describe import Description, describe_array, describe_rest, describe_value
from ._names import outline


@final
@dataclasses.dataclass(frozen=True)
class Identity:
    """An experiment as it began. Files name these fields, so they stay.

    Attributes:
        arrays: Every array of the run, exactly.
        settings: All else that training depends on: the rest of the run, and PBT.
        evaluate: The function that scores the records.
    """

    arrays: Description
    settings: Description
    evaluate: Description

    @staticmethod
    def of(run: Tree, pbt: Any, evaluate: Any, *, arrays: bool = True) -> "Identity":
        leaves = outline(run).leaves if arrays else {}
        return Identity(
            {name: describe_array(x) for name, x in leaves.items() if eqx.is_array(x)},
            describe_rest(run) | describe_value(pbt, "pbt"),
            describe_value(evaluate, "evaluate"),
        )

    @staticmethod
    def from_bytes(data: np.ndarray) -> "Identity":
        return Identity(**json.loads(data.tobytes()))

    def to_bytes(self) -> np.ndarray:
        return np.frombuffer(json.dumps(vars(self)).encode(), np.uint8)

    def without_state(self, before: "Identity", after: "Identity") -> "Identity":
        """Drops what training has changed between two moments, such as a counter in a global.

        That is state, not a setting, and a later call need not begin with the same.
        """

        def kept(own: Description, old: Description, new: Description) -> Description:
            return {name: x for name, x in own.items() if old.get(name) == new.get(name)}

        settings = kept(self.settings, before.settings, after.settings)
        return Identity(self.arrays, settings, kept(self.evaluate, before.evaluate, after.evaluate))

    def has_settings_of(self, other: "Identity") -> bool:
        return not any(_differences(self.settings, other.settings))

    def check(self, given: "Identity", path: Path) -> None:
        """Raises unless `given` is this experiment, which the checkpoint at `path` belongs to."""
        # The first process wrote the settings, and those of another may hold its own number.
        settings = _differences(self.settings, given.settings) if is_main_process() else ()
        if differences := [*settings, *_differences(self.arrays, given.arrays)]:
            raise another_experiment(path, differences)
        if is_main_process() and (
            changed := next(_differences(self.evaluate, given.evaluate), None)
        ):
            warnings.warn(
                f"The earlier records in {path} were scored by another `evaluate`: {changed}.",
                stacklevel=2,
            )


def _differences(saved: Description, given: Description) -> Iterator[str]:
    """Only names that both have count, so that a class of a library can gain or lose a field."""
    for name, old in saved.items():
        if (new := given.get(name, old)) == old:
            continue
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            old, new = next((a, b) for a, b in zip(old, new) if a != b)
        yield difference(name, old, new)


def difference(name: str, old: Any, new: Any) -> str:
    return f"`{name}` was {old!s}, but this run has {new!s}"


def another_experiment(path: Path, differences: list[str]) -> ValueError:
    # A new key or coefficient changes what is drawn from it, so the plainest cause comes first.
    first, *others = sorted(
        differences, key=lambda x: (not x.startswith("`key`"), "SHA-" in x, x.startswith("`carry"))
    )
    names = [other.split(" was ")[0] for other in others]
    also = f" Also different: {', '.join(names[:5])}{', and more' * (len(names) > 5)}."
    return ValueError(
        f"{path} is from another experiment: at its start {first}.{also * bool(others)} Build the "
        "run as before to resume, or give this call of `train` a folder of its own. To go on in "
        "spite of the change, train the run that `rl.load(checkpoints.latest(), run)` gives."
    )
