"""The base of the agents that learn action values from replay."""

import abc
from collections.abc import Callable
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from ..backend._random import split
from ..core._calls import call, map_batch
from ..core._data import Batch, Extras, Transition, first_steps, windows_of
from ..core._masks import check_mask
from ..core._policy import Decision, Memory, check_single
from ..core._schedules import Schedule, as_schedule, value_at
from ..core._spaces import Space, num_actions, unmask, zeros
from ..core._target import Target
from ..losses._n_step import NStep, multi_n_step
from ..losses._td import bootstrapped, greedy, take_action
from ..networks._layers import shares_noise
from ..networks._parts import inputs
from ..networks._recall import first_memory, has_memory, recall
from ..support._arguments import as_coefficient, as_count, as_int32_leaf, as_n_steps
from ..support._tree import replace
from ..support._types import (
    Action,
    Coefficient,
    Count,
    Counts,
    Key,
    Leaf,
    Number,
    Obs,
    Scalar,
    Self,
    Tree,
)
from ._base import AbstractReplayAgent
from ._exploration import (
    count_informed,
    default_epsilon,
    epsilon_greedy,
    first_need,
    needs_held_noise,
)
from ._learning import AbstractLearningAgent, ValueMetrics, value_limit
from ._sequence_replay import Losses, SequenceReplay

_N_STEPS = 6


@final
class QInfo(ValueMetrics):
    """The report on one update.

    Attributes:
        priorities: The loss of each sample, before weighting. For a sequence it is a mix of the
            largest and the mean loss of its steps.
        loss: The weighted mean loss.
        q_value: The mean value of the actions taken.
    """

    priorities: Float[Array, "*members batch"]
    loss: Float[Array, "*members"]
    q_value: Float[Array, "*members"]


class AbstractQAgent(AbstractReplayAgent, AbstractLearningAgent):
    """Epsilon-greedy acting, and n-step updates against a target network.

    A subclass says what its network outputs for each action (a value, a distribution, a value for
    each head), and what the loss of one such output is.
    """

    _target: Target
    gamma: Coefficient
    epsilon: Schedule
    n_steps: tuple[int, ...] = eqx.field(static=True)
    double: bool = eqx.field(static=True)
    hold_noise: int = eqx.field(static=True)
    _sequences: SequenceReplay | None
    _informed_updates: Integer[Array, "*members"] | None
    _needs_held_noise: Bool[Array, "*members"] | None
    _takes_short_windows: bool = eqx.field(static=True, default=False, kw_only=True)
    _axes: ClassVar[tuple[str, ...]] = ("actions",)
    _is_branchless = True

    def _set_targets(
        self, gamma: Number, n_steps: Counts | None, tau: Number, period: Number
    ) -> None:
        period = as_int32_leaf(period, "target_period")
        self._target = Target(self.q_network, tau=tau, period=period)
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(_N_STEPS if n_steps is None else n_steps)
        self._takes_short_windows = n_steps is None and not has_memory(self.q_network)

    def _set_choices(self, epsilon: Schedule | None, double: bool, hold_noise: Count) -> None:
        self._informed_updates = None
        if epsilon is None:
            epsilon, self._informed_updates = default_epsilon(0.01, 2_500)
        self.epsilon = as_schedule(epsilon, "epsilon", high=1.0)
        self.double = double
        self.hold_noise = as_count(hold_noise, "hold_noise")
        self._needs_held_noise = first_need(self.hold_noise)

    def _outputs(self, network: Tree, obs: Obs, key: Key | None) -> Float[Array, "actions ..."]:
        """The output of `network` for each action. A key turns its noise on, if it has any."""
        return network_outputs(network, obs, key, self._axes)

    @abc.abstractmethod
    def _value(self, output: Array) -> Scalar:
        """The expected return that one action's output stands for."""

    @abc.abstractmethod
    def _loss(self, output: Array, ahead: NStep, next_output: Array, extras: Extras) -> Scalar:
        """The loss of one action's output, given the target's output some steps `ahead`."""

    def _next_output(self, chooser: Array, target: Array, legal: Tree) -> Array:
        """The target's output for the action that is best by `chooser`'s outputs."""
        return take_action(target, greedy(jax.vmap(self._value)(chooser), legal))

    @property
    def q_network(self) -> Tree:
        """The network that learns."""
        return self._learner.model

    @property
    def target_network(self) -> Tree:
        """The copy of `q_network` that targets come from."""
        return self._target.model

    @property
    def tau(self) -> Leaf:
        return self._target.tau

    @property
    def target_period(self) -> Leaf:
        return self._target.period

    @property
    def priority_mix(self) -> Leaf:
        return self._sequences and self._sequences.priority_mix

    @property
    def window(self) -> int:
        sequences = self._sequences
        return max(self.n_steps) + (sequences.burn_in + sequences.length - 1 if sequences else 0)

    def q_values(self, obs: Obs, memory: Memory = None) -> Float[Array, " actions"]:
        """The expected return of each action, legal or not, in one observation.

        A recurrent agent needs the `memory` that `step` would be given with it.
        """
        check_single(self, "q_values")
        return self._q_values(obs, memory, None)[0]

    def _q_values(self, obs: Obs, memory: Memory, key: Key | None) -> tuple[Array, Memory]:
        network, obs, memory = recall(self.q_network, obs, memory, key)
        return jax.vmap(self._value)(self._outputs(network, inputs(obs), key)), memory

    def start(self, *, key: Key) -> Memory:
        return first_memory(self.q_network)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        if not explore:
            check_single(self, "step")
            values, next_memory = self._q_values(obs, memory, None)
            return greedy(values, unmask(obs)[1]), next_memory, None
        noise_key, key = split(key)
        values, next_memory = self._q_values(obs, memory, noise_key)
        extras = self._sequences and self._sequences.store(memory)
        return self._explore(values, obs, key), next_memory, extras

    def _explore(self, values: Array, obs: Obs, key: Key) -> Action:
        count = self.updates if self._informed_updates is None else self._informed_updates
        return epsilon_greedy(values, value_at(self.epsilon, count), unmask(obs)[1], key=key)

    def update(self, batch: Batch, *, key: Key) -> tuple[Self, QInfo]:
        """One gradient step on the weighted mean loss of `batch`, and one tick of the target."""
        check_single(self, "update")
        windows, mask = windows_of(batch, self.window, self._takes_short_windows)
        limit = value_limit(jnp.where(mask, windows.reward, 0), self.gamma)

        def loss(network: Tree) -> tuple[Scalar, QInfo]:
            if self._sequences is None:
                found = self._window_losses(network, windows, mask, key)
            else:
                found = self._sequences.losses(self, network, windows, mask, key)
            total = jnp.mean(batch.weights * found.losses)
            info = QInfo(
                found.priorities, total, found.q_value, td_error=found.td_error, value_limit=limit
            )
            return self._with_aux_loss(total, info, found.network, found.steps, key)

        learner, info = self._descend(self._learner, loss)
        target = self._target.track(learner.model)
        agent = replace(
            self,
            _learner=learner,
            _target=target,
            _informed_updates=count_informed(self._informed_updates, windows, mask),
            _needs_held_noise=needs_held_noise(first_steps(windows), self.hold_noise),
        )
        return agent, info

    def _window_losses(self, network: Tree, windows: Transition, mask: Array, key: Key) -> Losses:
        """Without a memory, only the first step of each window is learned from."""

        def one(window: Transition, mask: Array, key: Key) -> tuple[Scalar, Scalar, Scalar]:
            key, *keys = split(key, 3)

            def bootstrap(obs: Obs) -> Array:
                return self._bootstrap((self.q_network, obs), (self.target_network, obs), keys)

            return self._step_loss(network, window, mask, bootstrap, key)

        is_shared = shares_noise(network)
        losses, values, errors = map_batch(one, windows, mask, key=key, shared_key=is_shared)
        return Losses(losses, losses, values.mean(), errors.mean(), network, first_steps(windows))

    def _bootstrap(self, online: tuple[Tree, Obs], target: tuple[Tree, Obs], keys: Tree) -> Array:
        """The output to bootstrap from, given each network with the successor as it sees that."""
        obs, legal = unmask(online[1])
        outputs = self._outputs(target[0], unmask(target[1])[0], keys[1])
        chooser = self._outputs(online[0], obs, keys[0]) if self.double else outputs
        return self._next_output(chooser, outputs, legal)

    def _step_loss(
        self,
        network: Tree,
        window: Transition,
        mask: Array,
        bootstrap: Callable[[Obs], Array],
        key: Key,
    ) -> tuple[Scalar, Scalar, Scalar]:
        """The summed n-step losses of a window's first step, its value and its mean TD error."""
        first = jax.tree.map(lambda x: x[0], window)
        output = take_action(self._outputs(network, inputs(first.obs), key), first.action)
        value = self._value(output)
        loss = error = jnp.zeros((), output.dtype)
        for ahead in multi_n_step(window, self.gamma, mask, self.n_steps):
            next_output = bootstrap(ahead.next_obs)
            loss += self._loss(output, ahead, next_output, first.extras)
            target = bootstrapped(ahead.reward, ahead.discount, self._value(next_output))
            error += jnp.abs(value - target)
        return loss, value, error / len(self.n_steps)

    def _check_networks(self, observation_space: Space, action_space: Space) -> None:
        check_q_values(self, observation_space, action_space)


def check_q_values(agent: Tree, observation_space: Space, action_space: Space) -> None:
    actions, obs = num_actions(action_space, type(agent).__name__), zeros(observation_space)
    values = jax.eval_shape(lambda: agent.q_values(obs, first_memory(agent.q_network)))
    if len(values) != actions:
        raise ValueError(
            f"`q_network` values {len(values)} actions, but the environment has {actions}: build "
            "it from `env.action_space`."
        )
    check_mask(obs, action_space)


def network_outputs(network: Tree, obs: Obs, key: Key | None, axes: tuple[str, ...]) -> Array:
    """`network(obs)`, checked to have `axes`."""
    outputs = call(network, obs, key=key)
    if jnp.ndim(outputs) != len(axes):
        raise ValueError(
            f"`q_network(obs)` must give an array [{', '.join(axes)}], got shape "
            f"{jnp.shape(outputs)}. `num_atoms` gives an `rl.QNetwork` an axis of atoms."
        )
    return outputs
