"""A description of a run that fits a screen."""

import dataclasses
import textwrap

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..agents._base import AbstractAgent
from ..backend._memory import tree_bytes
from ..backend._processes import is_global
from ..core._learner import Learner, Target
from ..core._sums import Moments
from ..support._tracing import is_traced
from ..support._tree import describe, is_shaped
from ..support._types import Tree
from ._source import Run

# Settings that a part offers as properties.
_PROPERTIES = "learning_rate", "updates", "tau", "capacity", "num_envs", "buffer", "data"
_NOT_SHOWN = Learner | Target | Moments | None


def summarize(run: Run) -> str:
    """Each part with its settings, but not its networks. `eqx.tree_pformat` shows everything."""
    words = run._steps_done.words
    shape = words.shape[:-1] if is_shaped(words) else ()
    fields = {"population_shape": shape} | ({"steps": run.steps} if _is_known(words) else {})
    lines = [f"{name}={_text(x, shape, 2)}," for name, x in (fields | _settings(run)).items()]
    body = [textwrap.fill(x, 100, initial_indent="  ", subsequent_indent="    ") for x in lines]
    return "\n".join([f"{type(run).__name__}(  # {tree_bytes(run) / 2**20:,.1f} MiB", *body, ")"])


def _settings(module: Tree) -> dict[str, Tree]:
    names = [field.name for field in dataclasses.fields(module) if field.name[0] != "_"]
    names += [name for name in _PROPERTIES if isinstance(getattr(type(module), name, 0), property)]
    settings = {name: getattr(module, name, None) for name in names}
    return {name: x for name, x in settings.items() if not isinstance(x, _NOT_SHOWN)}


def _is_known(x: object) -> bool:
    is_here = isinstance(x, jax.Array) and not (is_traced(x) or x.is_deleted() or is_global(x))
    return is_here or isinstance(x, np.ndarray)


def _is_by_side(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(x, eqx.Module) for x in value.values())


def _text(value: Tree, shape: tuple[int, ...], depth: int) -> str:
    if isinstance(value, eqx.Module):
        left = depth - (not isinstance(value, AbstractAgent))
        parts = [f"{k}={_text(x, shape, left)}" for k, x in _settings(value).items() if depth]
        has_more = not parts and dataclasses.fields(value)
        return f"{type(value).__name__}({'...' if has_more else ', '.join(parts)})"
    if _is_by_side(value):
        parts = [f"{k!r}: {_text(x, shape, depth)}" for k, x in value.items()]
        return "{" + ", ".join(parts) + "}"
    if _is_known(value) and value.shape == shape and jnp.issubdtype(value.dtype, jnp.number):
        low, high = (f"{f(np.asarray(value)).item():.7g}" for f in (np.min, np.max))
        return low if low == high else f"{low} to {high}"
    return textwrap.shorten(getattr(value, "__name__", None) or describe(value), 60)
