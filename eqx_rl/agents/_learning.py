"""What our agents have in common: networks, a loss, and one `Learner` that holds the rate."""

import abc
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Integer

from ..backend._kernels import global_norm
from ..core._calls import extra_key
from ..core._data import Transition, flatten_steps
from ..core._env import Spaces
from ..core._learner import Learner
from ..core._rollout import example_transition
from ..core._schedules import value_at
from ..core._spaces import Space, zeros
from ..core._unlearned import split_weights
from ..networks._recall import as_data, first_memory, has_memory, replay
from ..support._functions import as_function
from ..support._structure import conform, describe
from ..support._tree import replace, select
from ..support._types import Flag, Key, Obs, Scalar, Tree
from ._base import AbstractAgent
from ._reports import AnyReport, UpdateMetrics

AuxLoss: TypeAlias = Callable[[Tree, Transition, Key], ArrayLike]
"""`aux_loss(networks, transitions, key)`: a scalar, for transitions with a leading batch axis."""


def as_aux_loss(aux_loss: object) -> AuxLoss | None:
    if aux_loss is None:
        return None
    return as_function(aux_loss, "aux_loss(networks, transitions, key)")


def setting_at(path: str) -> Any:
    """An attribute for a setting that a part holds, so that it is found by its argument's name."""
    return property(operator.attrgetter(path), doc=f"The same as `{path}`.")


class AbstractLearningAgent(AbstractAgent):
    """An agent that learns by gradient descent. All of the library's are built on it.

    Attributes:
        learner: The main networks with their optimiser. It holds the learning rate and the clipping
            for any `Learner.follower` too.
        aux_loss: A further loss, or `None`.
        updates: The number of calls of `update` so far, which is what schedules count.
    """

    learner: Learner
    aux_loss: AuxLoss | None
    updates: eqx.AbstractVar[Integer[Array, "*members"]]
    learning_rate = setting_at("learner.learning_rate")
    max_grad_norm = setting_at("learner.max_grad_norm")

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.updates.shape

    @property
    def networks(self) -> Tree:
        """What `aux_loss` is given."""
        return self.learner.model

    def _apply(self, learner: Learner, grads: Tree) -> Learner:
        rate = value_at(self.learning_rate, self.updates)
        return learner.apply_at(grads, rate, self.max_grad_norm)

    def descend(
        self, learner: Learner, loss: Callable[..., Tree], *args: Tree
    ) -> tuple[Learner, Tree]:
        """`learner.step(loss, *args)` at this agent's rate. A report gains its `grad_norm`."""
        grads, aux = learner.gradients(loss, *args)
        if isinstance(aux, UpdateMetrics):
            weights, _ = split_weights(grads)
            aux = replace(aux, grad_norm=global_norm(weights))
        return self._apply(learner, grads), aux

    def descend_if_finite(
        self, learner: Learner, loss: Callable[..., Tree], *args: Tree
    ) -> tuple[Learner, Tree, Scalar, Flag]:
        """`descend`, unless the gradient is not finite. Also gives its norm or 0, and if it was."""
        grads, aux = learner.gradients(loss, *args)
        weights, _ = split_weights(grads)
        norm = global_norm(weights)
        is_finite = jnp.isfinite(norm)
        learner = select(is_finite, self._apply(learner, grads), learner)
        return learner, aux, jnp.where(is_finite, norm, 0), is_finite

    def with_aux_loss(
        self, loss: Scalar, report: AnyReport, networks: Tree, transitions: Transition, key: Key
    ) -> tuple[Scalar, AnyReport]:
        """Adds any `aux_loss` to `loss`, and its value to `report`."""
        if self.aux_loss is None:
            return loss, report
        extra = self.aux_loss(networks, as_data(transitions, networks), extra_key(key, "aux_loss"))
        if not eqx.is_array_like(extra) or jnp.shape(extra) != ():
            raise ValueError(
                f"`aux_loss` must give one number, got {describe(extra)}: take the mean over the "
                "batch."
            )
        extra = jnp.asarray(extra, loss.dtype)
        return loss + extra, replace(report, aux_loss=extra)

    @abc.abstractmethod
    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        """Raises if the networks do not fit these spaces."""

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self.check_networks(observation_space, action_space)
        if self.aux_loss is not None:
            self._check_aux_loss(Spaces(observation_space, action_space))

    def _check_aux_loss(self, spaces: Spaces) -> None:
        example = example_transition(spaces, self), first_memory(self.networks)

        def on_a_batch(key: Key) -> Tree:
            steps, memory = jax.tree.map(lambda x: jnp.broadcast_to(x, (64, *x.shape)), example)
            sequences = jax.tree.map(lambda x: x[None], steps)
            networks, sequences = replay(self.networks, sequences, memory)
            steps = flatten_steps(sequences)
            return self.with_aux_loss(jnp.zeros(()), UpdateMetrics(), networks, steps, key)

        try:
            jax.eval_shape(on_a_batch, jr.key(0))
        except Exception as error:
            if has_memory(self.networks):
                hint = " One without a memory takes `obs.obs`."
            else:
                hint = ""
            error.add_note(
                "`aux_loss(networks, transitions, key)` is given the agent's networks, here "
                f"{describe(self.networks)}, and transitions with a leading batch axis. A network "
                f"takes one sample, so map it with `jax.vmap`.{hint}"
            )
            raise


def try_out(
    agent: AbstractAgent, obs: Obs, action_space: Space, value: Callable[[Obs], Tree]
) -> None:
    """Traces acting and `value` on `obs`, and checks that the action fits its space."""

    def both(key: Key) -> Tree:
        action, _, _ = agent.step(obs, agent.start(key=key), key=key)
        return conform(action, zeros(action_space), "action"), value(obs)

    jax.eval_shape(both, jr.key(0))
