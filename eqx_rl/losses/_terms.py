"""What the terms of all agents' losses have in common."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..support._functions import as_function
from ..support._structure import describe
from ..support._types import Scalar, Tree, default_float

Metrics: TypeAlias = dict[str, Array]
Loss: TypeAlias = ArrayLike | tuple[ArrayLike, Metrics]
"""What a loss returns: its value, or that with numbers to record, by name."""


@final
class ReturnDistribution(NamedTuple):
    """The target of an agent that learns categorical distributions.

    Attributes:
        returns: Its support, which need not be the network's atoms.
        probs: The probability of each.
    """

    returns: Float[Array, " atoms"]
    probs: Float[Array, " atoms"]


def chosen_term(term: object, call: str, default: Callable[..., Tree], **settings: object) -> Tree:
    """A user's `term`, which is called as `call`, or else `default(**settings)`.

    A setting of `None` has not been given. Any other belongs to the default term alone.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if term is None:
        return default(**given)
    if given:
        name = call.partition("(")[0]
        raise TypeError(
            f"`{min(given)}` is a setting of the default `{name}`, which you have replaced: leave "
            "it out, or give it to your own."
        )
    return as_function(term, call)


def checked_term(value: Tree, shape: tuple[int, ...], name: str) -> Array:
    """A term's result as floats. A wrong shape would broadcast, and train on something else."""
    if not eqx.is_array_like(value) or jnp.shape(value) != shape:
        wanted = f"an array of shape {shape}" if shape else "one number"
        raise ValueError(f"`{name}` must give {wanted}, got {describe(value)}.")
    return jnp.asarray(value, default_float())


def checked_loss(result: Loss, shape: tuple[int, ...], name: str) -> tuple[Array, Metrics]:
    """A loss's value, and its metrics as scalars."""
    metrics = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        result, metrics = result
    means = {key: jnp.mean(jnp.asarray(x, default_float())) for key, x in metrics.items()}
    return checked_term(result, shape, name), means


def checked_target(target: Tree, shape: tuple[int, ...], atoms: Array | None) -> Tree:
    """The result of a `td_target`: an array of `shape` or, if there are `atoms`, a distribution."""
    if atoms is None:
        return checked_term(target, shape, "td_target")
    if not isinstance(target, ReturnDistribution):
        raise TypeError(
            "For a network with atoms, `td_target` must give an `rl.ReturnDistribution`, got "
            f"{describe(target)}."
        )
    return target


def expected_return(target: Array | ReturnDistribution) -> Scalar:
    if isinstance(target, ReturnDistribution):
        return jnp.sum(target.probs * target.returns)
    return target.mean()
