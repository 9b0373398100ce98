"""The arrays of a network that no optimiser changes: frozen weights and running statistics."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..support._gradients import detach
from ..support._tree import map_arrays, replace
from ..support._types import Coefficient, Key, T, Tree
from ._calls import call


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

    module: Tree

    def __call__(self, *args: Tree, key: Key | None = None, **kwargs: Tree) -> Tree:
        return call(map_arrays(jax.lax.stop_gradient, self.module), *args, key=key, **kwargs)

    def __getattr__(self, name: str) -> Tree:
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


def split_weights(model: Tree) -> tuple[Tree, Tree]:
    """The floating-point arrays that an optimiser changes, and all the rest."""
    return eqx.partition(model, eqx.is_inexact_array, is_leaf=_is_unlearned)


def has_statistics(model: Tree) -> bool:
    nodes = jax.tree.leaves(model, is_leaf=_is_unlearned)
    return any(isinstance(node, RunningStatistics) for node in nodes)


def map_statistics(f: Callable[..., RunningStatistics], model: T, *rest: Tree) -> T:
    """Applies `f` to the running statistics of `model` that are not frozen."""

    def visit(node: Tree, *more: Tree) -> Tree:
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
