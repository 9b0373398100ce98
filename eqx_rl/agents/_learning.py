"""What our agents have in common: networks, a loss, and one `Learner` that holds the rate."""

import abc
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, ArrayLike, Float, Integer

from ..backend._kernels import global_norm
from ..core._calls import extra_key
from ..core._data import Transition, flatten_steps
from ..core._env import Spaces
from ..core._learner import Learner, Optimizer
from ..core._rollout import example_transition
from ..core._schedules import Schedule, value_at
from ..core._spaces import Space, zeros
from ..core._unlearned import split_weights
from ..networks._recall import as_data, first_memory, has_memory, replay
from ..support._arguments import as_coefficient
from ..support._functions import closes_over_tracer
from ..support._structure import conform, describe
from ..support._tree import copy, replace, select
from ..support._types import Coefficient, Flag, Key, Leaf, Number, Obs, Scalar, Self, Tree
from ._base import AbstractAgent

AuxLoss: TypeAlias = Callable[[Tree, Transition, Key], ArrayLike]
"""`aux_loss(networks, transitions, key)`: a scalar, for transitions with a leading batch axis."""


class UpdateMetrics(eqx.Module):
    """The base of an update's report.

    Attributes:
        aux_loss: The value of that loss, if there is one.
        grad_norm: The global norm of the gradient, before any clipping.
    """

    aux_loss: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    grad_norm: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)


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


Info = TypeVar("Info", bound=UpdateMetrics)


class AbstractLearningAgent(AbstractAgent):
    """An agent that learns by gradient descent.

    `_learner` holds the learning rate and the clipping. A network that is stepped apart from it,
    such as SAC's actor, has a `Learner._follower`. Schedules count calls of `update`.
    """

    _learner: Learner
    aux_loss: Tree

    def _set_learner(
        self, networks: Tree, rate: Schedule, optimizer: Optimizer, clip: Number | None, aux: Tree
    ) -> None:
        if aux is not None and not callable(aux):
            raise TypeError(
                "`aux_loss` must be a function of `(networks, transitions, key)`, got "
                f"{describe(aux)}."
            )
        if closes_over_tracer(aux):
            raise TypeError(
                "`aux_loss` closes over a value that differs between members, or is traced. Pass "
                "it as an argument: `eqx.Partial(f, value)`, with `f(value, networks, ...)`."
            )
        self._learner = Learner(
            networks, learning_rate=rate, optimizer=optimizer, max_grad_norm=clip
        )
        self.aux_loss = copy(aux)

    @property
    def learning_rate(self) -> Leaf:
        return self._learner.learning_rate

    @property
    def max_grad_norm(self) -> Leaf:
        return self._learner.max_grad_norm

    @property
    def updates(self) -> Leaf:
        """The number of calls of `update` so far."""
        return self._learner.updates

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.updates.shape

    @property
    def _networks(self) -> Tree:
        """What `aux_loss` is given."""
        return self._learner.model

    def _apply(self, learner: Learner, grads: Tree) -> Learner:
        return learner._apply(grads, value_at(self.learning_rate, self.updates), self.max_grad_norm)

    def _descend(
        self, learner: Learner, loss: Callable[..., Tree], *args: Tree
    ) -> tuple[Learner, Tree]:
        """`learner.step(loss, *args)` at this agent's rate. A report gains its `grad_norm`."""
        grads, aux = learner._gradients(loss, *args)
        if isinstance(aux, UpdateMetrics):
            aux = replace(aux, grad_norm=global_norm(split_weights(grads)[0]))
        return self._apply(learner, grads), aux

    def _descend_if_finite(
        self, learner: Learner, loss: Callable[..., Tree], *args: Tree
    ) -> tuple[Learner, Tree, Scalar, Flag]:
        """Also gives the gradient's norm, or 0, and whether it was skipped as not finite."""
        grads, aux = learner._gradients(loss, *args)
        norm = global_norm(split_weights(grads)[0])
        finite = jnp.isfinite(norm)
        learner = select(finite, self._apply(learner, grads), learner)
        return learner, aux, jnp.where(finite, norm, 0), ~finite

    def _with_aux_loss(
        self, loss: Scalar, info: Info, networks: Tree, transitions: Transition, key: Key
    ) -> tuple[Scalar, Info]:
        if self.aux_loss is None:
            return loss, info
        extra = self.aux_loss(networks, as_data(transitions, networks), extra_key(key, 2))
        if not eqx.is_array_like(extra) or jnp.shape(extra) != ():
            raise ValueError(
                f"`aux_loss` must give one number, got {describe(extra)}: take the mean over the "
                "batch."
            )
        extra = jnp.asarray(extra, loss.dtype)
        return loss + extra, replace(info, aux_loss=extra)

    @abc.abstractmethod
    def _check_networks(self, observation_space: Space, action_space: Space) -> None:
        """Raises if the networks do not fit these spaces."""

    def _try_out(self, obs: Obs, action_space: Space, value: Callable[[Obs], Tree]) -> None:
        """Traces acting and `value` on `obs`, and checks that the action fits its space."""

        def both(key: Key) -> Tree:
            action = self.step(obs, self.start(key=key), key=key)[0]
            return conform(action, zeros(action_space), "action"), value(obs)

        jax.eval_shape(both, jr.key(0))

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self._check_networks(observation_space, action_space)
        if self.aux_loss is None:
            return
        example = example_transition(Spaces(observation_space, action_space), self)

        def on_a_batch(key: Key) -> Tree:
            one = example, first_memory(self._networks)
            steps, memory = jax.tree.map(lambda x: jnp.broadcast_to(x, (64, *x.shape)), one)
            networks, steps = replay(self._networks, jax.tree.map(lambda x: x[None], steps), memory)
            zero = jnp.zeros(())
            return self._with_aux_loss(zero, UpdateMetrics(), networks, flatten_steps(steps), key)

        try:
            jax.eval_shape(on_a_batch, jr.key(0))
        except Exception as error:
            hint = " One without a memory takes `obs.obs`." if has_memory(self._networks) else ""
            error.add_note(
                "`aux_loss(networks, transitions, key)` is given the agent's networks, here "
                f"{describe(self._networks)}, and transitions with a leading batch axis. A network "
                f"takes one sample, so map it with `jax.vmap`.{hint}"
            )
            raise


class AbstractRolloutAgent(AbstractLearningAgent):
    """An agent that counts its own updates, since one may make many gradient steps, or none."""

    _updates: Integer[Array, "*members"]
    gamma: Coefficient

    def _set_rollouts(self, gamma: Number) -> None:
        self._updates = jnp.zeros((), jnp.int32)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)

    @property
    def updates(self) -> Leaf:
        """The number of calls of `update` so far."""
        return self._updates

    def _updated(self, learner: Learner, **fields: Tree) -> Self:
        updates = optax.safe_increment(self.updates)
        return replace(self, _learner=learner, _updates=updates, **fields)
