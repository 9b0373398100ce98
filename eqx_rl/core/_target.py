"""A slowly moving copy of a model."""

from typing import Generic, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from ..backend._precision import Remainders, check_not_cast_later, narrow, widen, zero_remainders
from ..support._arguments import as_coefficient, as_int32_leaf
from ..support._tree import copy, replace, select
from ..support._types import Coefficient, Number, Tree
from ._unlearned import Frozen

Model = TypeVar("Model")


@final
class Target(eqx.Module, Generic[Model]):
    """A copy of a model that follows it: `target = (1 - tau) * target + tau * online`.

    That move is made on every `period`-th call of `track`. So `tau=0.005` alone is Polyak
    averaging, and `period=500` alone is a periodic copy.
    """

    model: Model
    tau: Coefficient
    period: Integer[Array, "*members"]
    _since_move: Integer[Array, "*members"]
    _remainders: Remainders

    def __init__(self, model: Model, *, tau: Number = 1.0, period: Number = 1):
        self.model = copy(model)
        self.tau = as_coefficient(tau, "tau", high=1.0)
        self.period = as_int32_leaf(period, "period")
        self._since_move = jnp.zeros((), jnp.int32)
        self._remainders = zero_remainders(self.model)

    def track(self, online: Model) -> "Target":
        """Counts one call, and moves towards `online` if that is due."""
        due = self._since_move + 1 >= self.period
        old = self.model, self._remainders
        model, remainders = select(due, polyak(*old, online, self.tau), old)
        since_move = jnp.where(due, 0, self._since_move + 1)
        return replace(self, model=model, _remainders=remainders, _since_move=since_move)


def polyak(old: Model, remainders: Remainders, new: Model, tau: Array) -> tuple[Model, Remainders]:
    """`(1 - tau) * old + tau * new` for the floating-point arrays that are not `Frozen`."""

    def mix(old: Tree, new: Tree) -> Tree:
        if not eqx.is_inexact_array(old):
            return old
        share = jnp.asarray(tau, old.dtype)
        new = new.astype(old.dtype)
        # A constant infinity, as in an attention mask, would be multiplied by 0.
        return jnp.where(jnp.isinf(old), new, (1 - share) * old + share * new)

    check_not_cast_later(old, remainders)
    mixed = jax.tree.map(mix, widen(old, remainders), new, is_leaf=lambda x: isinstance(x, Frozen))
    return narrow(mixed, old, remainders)
