"""What an agent reports on an update. `train` records the mean of each scalar in it."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ..support._structure import describe
from ..support._tree import replace
from ..support._types import Scalar, Self, Tree, default_float


class UpdateMetrics(eqx.Module):
    """The base of an update's report.

    Attributes:
        aux_loss: The value of that loss, if there is one.
        grad_norm: The global norm of the gradient, before any clipping.
        metrics: Further scalars by name, from the terms of the loss or from wrappers.
    """

    aux_loss: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    grad_norm: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    metrics: dict[str, Float[Array, "*members"]] = eqx.field(default_factory=dict, kw_only=True)

    def with_metrics(self, **metrics: ArrayLike) -> Self:
        """This report with further scalars, which go into `history.metrics` by these names."""
        for name, value in metrics.items():
            if name in self.metrics or getattr(self, name, None) is not None:
                raise ValueError(f"The report has a `{name}` already: give yours another name.")
            if jnp.shape(value) != jnp.shape(self.grad_norm if self.grad_norm is not None else 0):
                raise ValueError(f"The metric `{name}` must be one number, got {describe(value)}.")
        added = {name: jnp.asarray(value, default_float()) for name, value in metrics.items()}
        return replace(self, metrics=self.metrics | added)


AnyReport = TypeVar("AnyReport", bound=UpdateMetrics)


class ValueMetrics(UpdateMetrics):
    """The base of the report of an agent that learns values.

    Attributes:
        td_error: The mean absolute difference between a value and its target.
        value_limit: The largest size that a true value can have, given the batch's rewards.
    """

    td_error: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    value_limit: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)

    def times(self, scale: Scalar) -> Self:
        """The report with all that is in units of reward multiplied by `scale`."""
        in_rewards = {"q_value", "value", "td_error", "value_limit"}
        fields = {name: x for name, x in vars(self).items() if name in in_rewards}
        return replace(self, **jax.tree.map(lambda x: x * scale, fields))


def value_limit(rewards: Array, gamma: Scalar) -> Scalar:
    """The discounted sum of the largest reward for ever. It stays finite at a `gamma` of 1."""
    # On a CPU, XLA unrolls the maximum of `abs` over a rollout into a kernel that compiles slowly.
    largest = jnp.maximum(rewards.max(), -rewards.min())
    return largest / jnp.maximum(1 - gamma, 1e-6)


def explained_variance(errors: Array, targets: Array, active: Array | None) -> Scalar:
    """1 for a perfect prediction, and 0 for a constant. It is 0 if the targets do not vary."""
    variance = targets.var(where=active)
    share = errors.var(where=active) / jnp.where(variance > 0, variance, 1)
    return jnp.where(variance > 0, 1 - share, 0)


def scalars_in(report: Tree) -> dict[str, Array]:
    """The scalars of one learner's report, by name."""
    added = {}
    if isinstance(report, UpdateMetrics):
        added = report.metrics
        report = replace(report, metrics={})
    scalars = {}
    for path, value in jax.tree.leaves_with_path(report):
        if eqx.is_array(value) and value.shape == ():
            scalars[jax.tree_util.keystr(path, simple=True, separator=".")] = value
    return scalars | added
