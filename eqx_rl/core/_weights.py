"""The arrays that a gradient step does not simply move.

They are a loss's targets, frozen weights, running statistics, constrained weights, and 16-bit
weights.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32

from ..support._tree import map_arrays, replace
from ..support._types import Coefficient, Key, Leaf, Network, Node, Self, T, Tree
from ._calls import call

Remainders: TypeAlias = tuple[Float32[Array, "..."] | None, ...] | None
"""An entry for each leaf of a tree, or `None` if the tree has no 16-bit floats.

bfloat16 has 8 significant bits, so a Polyak step or a small gradient step rounds to no change at
all. Beside each such array we keep a float32 remainder, and work on the sum of the two.
"""


def detach(value: T, *, beside: Tree = None) -> T:
    """`stop_gradient` for the innermost differentiation alone.

    A target is a constant to the gradient step, but what that step does still depends on it.
    `stop_gradient` would hide that from whoever differentiates through the step.

    Args:
        value: Any PyTree.
        beside: Arrays that depend on what the innermost differentiation is by, such as a
            prediction. They tell which one that is, if `value` does not depend on it too.
    """
    floats, rest = eqx.partition(value, eqx.is_inexact_array)
    return eqx.combine(_detach(floats, eqx.filter(beside, eqx.is_inexact_array)), rest)


@jax.custom_jvp
def _detach(value: Tree, beside: Tree) -> Tree:
    return value


@functools.partial(_detach.defjvp, symbolic_zeros=True)
def _detach_jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    # The value does not go through `_detach` again, so an outer differentiation sees it.
    value = primals[0]
    return value, jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), value)


@final
class Frozen(eqx.Module):
    """A module whose arrays never change in training. It has the module's call and attributes.

    It has no optimiser state, weight decay leaves it alone, and a `BatchNorm` inside keeps to its
    stored statistics. Gradients still pass through it to its input.

    Example:
        ```python
        pretrained = rl.Frozen(eqx.nn.Linear(4, 16, key=key))
        critic = rl.ValueNetwork(env.observation_space, encoder=pretrained, key=key)
        ```
    """

    module: Network

    def __call__(self, *args: Tree, key: Key | None = None, **kwargs: Any) -> Tree:
        return call(map_arrays(jax.lax.stop_gradient, self.module), *args, key=key, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("module", "inference"):
            raise AttributeError(name)
        return getattr(self.module, name)


@final
class RunningStatistics(eqx.Module):
    """A moving mean and variance, which a `Learner` updates from the batches of its loss.

    A call cannot change a module, so `record` sends a batch's statistics out through the backward
    pass: the "gradient" of `mean` is the sum of the recorded means, and that of `count` their
    number. That works inside any network of the user's, and under `vmap` and `scan`.
    """

    mean: Float[Array, "*members size"]
    variance: Float[Array, "*members size"]
    count: Coefficient
    momentum: Coefficient
    training: bool = eqx.field(static=True, default=False)
    records: bool = eqx.field(static=True, default=True)

    def widened(self) -> "RunningStatistics":
        """In 16 bits, a small step of an average would be rounded away."""
        return jax.tree.map(lambda x: x.astype(jnp.float32) if x.itemsize < 4 else x, self)

    def stored(self) -> "RunningStatistics":
        """To normalise by. The loss that trains them must send them nothing but `record`'s sums."""
        return detach(self) if self.training and self.records else self

    def record(self, output: Array, mean: Array, variance: Array) -> Array:
        """Returns `output`, and notes the statistics if the loss depends on it."""
        if not self.records:
            return output
        mean, variance = detach((mean, variance), beside=self.mean)
        return _tie(output, jnp.sum(self.mean * mean + self.variance * variance) + self.count)

    def updated(self, sums: "RunningStatistics") -> "RunningStatistics":
        """Moves towards what was recorded. Early batches are averaged evenly, so as not to lag."""
        is_recorded = sums.count > 0
        step = jnp.where(is_recorded, jnp.maximum(1 - self.momentum, 1 / (self.count + 1)), 0)
        step = step[..., None]
        calls = jnp.maximum(sums.count, 1)[..., None]
        return replace(
            self,
            mean=self.mean + step * (sums.mean / calls - self.mean),
            variance=self.variance + step * (sums.variance / calls - self.variance),
            count=self.count + is_recorded.astype(self.count.dtype),
        )


@jax.custom_vjp
def _tie(output: Array, scalar: Array) -> Array:
    """Returns `output`, and gives `scalar` a gradient of exactly 1."""
    return output


_tie.defvjp(lambda output, scalar: (output, scalar), lambda x, grad: (grad, jnp.ones_like(x)))


def _is_unlearned(node: object) -> bool:
    return isinstance(node, Frozen | RunningStatistics)


def split_weights(model: Network) -> tuple[Tree, Tree]:
    """The floating-point arrays that an optimiser changes, and all the rest."""
    return eqx.partition(model, eqx.is_inexact_array, is_leaf=_is_unlearned)


def has_statistics(model: Network) -> bool:
    nodes = jax.tree.leaves(model, is_leaf=_is_unlearned)
    return any(isinstance(node, RunningStatistics) for node in nodes)


def map_statistics(f: Callable[..., RunningStatistics], model: T, *rest: Tree) -> T:
    """Applies `f` to the running statistics of `model` that are not frozen."""

    def visit(node: Node, *more: Node) -> Node:
        if isinstance(node, RunningStatistics):
            return f(node, *more)
        return node

    return jax.tree.map(visit, model, *rest, is_leaf=_is_unlearned)


def in_training(model: T, *, records: bool = True) -> T:
    """`model` with batch norms that normalise by the batch, and not by what they have stored.

    Only the model that a loss is differentiated by `records`. Any other would send its statistics
    into a gradient through the whole step.
    """
    return map_statistics(lambda x: replace(x, training=True, records=records), model)


class AbstractConstrained(eqx.Module):
    """A layer whose weights are brought back to an allowed set after each gradient step."""

    @abc.abstractmethod
    def projected(self) -> Self:
        """This layer with the nearest weights that are allowed."""


def project(weights: T) -> T:
    def is_constrained(node: object) -> bool:
        return isinstance(node, AbstractConstrained)

    return jax.tree.map(
        lambda x: x.projected() if is_constrained(x) else x, weights, is_leaf=is_constrained
    )


def _is_16_bit(leaf: Leaf) -> bool:
    return eqx.is_inexact_array(leaf) and leaf.dtype.itemsize < 4


def has_narrow_floats(tree: Tree) -> bool:
    return any(map(_is_16_bit, jax.tree.leaves(tree)))


def zero_remainders(tree: Tree) -> Remainders:
    """What `polyak` starts with: room for the bits that 16-bit weights would lose, if any."""
    if not has_narrow_floats(tree):
        return None
    leaves = jax.tree.leaves(tree)
    return tuple(jnp.zeros(x.shape, jnp.float32) if _is_16_bit(x) else None for x in leaves)


def widen(tree: T, remainders: Remainders) -> T:
    """Casts the 16-bit arrays of `tree` to float32, and adds their remainders."""
    if remainders is None:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, remainders, strict=True)
    return structure.unflatten(x if r is None else x.astype(r.dtype) + r for x, r in pairs)


def narrow(wide: T, like: T, remainders: Remainders) -> tuple[T, Remainders]:
    """Rounds `wide` to the dtypes of `like`, and returns it with the new remainders."""
    if remainders is None:
        return wide, None
    leaves, structure = jax.tree.flatten(wide)
    parts = [
        (x, None) if r is None else _round_with_remainder(x.astype(r.dtype), old.dtype)
        for x, old, r in zip(leaves, jax.tree.leaves(like), remainders, strict=True)
    ]
    return structure.unflatten(x for x, _ in parts), tuple(r for _, r in parts)


def _round_with_remainder(exact: Array, dtype: np.dtype) -> tuple[Array, Array]:
    # XLA may optimise away a cast to 16 bits and back, but never `reduce_precision`.
    rounded = jax.lax.reduce_precision(exact, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return rounded.astype(dtype), jnp.where(jnp.isfinite(rounded), exact - rounded, 0)


def check_not_cast_later(model: Network, remainders: Remainders) -> None:
    if remainders is None and has_narrow_floats(model):
        raise TypeError(
            "This network was cast to 16 bits after its agent was built, so small changes to its "
            "weights would be rounded away. Cast the network first, and build the agent from it; "
            "or keep float32 weights, and pass `compute_dtype=jnp.bfloat16`."
        )
