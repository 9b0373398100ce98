"""The base of the agents that learn action values from replay."""

from collections.abc import Callable
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from ..backend._kernels import fence
from ..backend._random import split
from ..core._calls import call, check_single, map_batch
from ..core._data import Batch, Extras, Transition, first_steps, unmask, windows_of
from ..core._learner import LinearSchedule, Target
from ..core._masks import check_mask
from ..core._policy import Decision, Memory
from ..core._spaces import Space, num_actions, zeros
from ..core._weights import detach
from ..losses._td import (
    QLoss,
    QSample,
    QTarget,
    expected_return,
    expected_values,
    greedy,
    multi_n_step,
)
from ..networks._encoder import network_inputs
from ..networks._mlp import shares_noise
from ..networks._recall import first_memory, has_memory, recall
from ..support._tree import replace
from ..support._types import (
    Coefficient,
    Key,
    Leaf,
    Network,
    Obs,
    Scalar,
    Self,
    Tree,
)
from ._base import AbstractReplayAgent
from ._exploration import (
    AbstractExploration,
    EpsilonGreedy,
    NoiseHold,
    explored_action,
)
from ._learning import (
    AbstractLearningAgent,
    ValueMetrics,
    checked_loss,
    checked_target,
    setting_at,
    value_limit,
)
from ._sequence_replay import Estimates, Losses, SequenceReplay, StepLoss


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
    """Acting on action values, and n-step updates against a target network.

    A subclass says what its network outputs for each action: a value, a distribution, or a value
    for each head. Its constructor sets `learner`, `aux_loss`, `gamma` and the fields below.

    Attributes:
        n_steps: The lengths of the returns, as a tuple.
        takes_short_windows: Whether a batch's windows may be shorter than the longest of those.
        target: The target network, with its `tau` and `period`.
        exploration: How it chooses among the values while it explores.
        noise_hold: For how long a run holds those choices.
        sequences: How it reads the buffer if it has a memory, and otherwise `None`.
            `SequenceReplay.of(q_network)` gives either.
        td_target: `td_target(sample)`, the target of a `QSample`.
        td_loss: `td_loss(sample, target)`, the loss of one.
    """

    target: Target
    gamma: Coefficient
    exploration: AbstractExploration
    noise_hold: NoiseHold
    sequences: SequenceReplay | None
    td_target: QTarget
    td_loss: QLoss
    n_steps: tuple[int, ...] = eqx.field(static=True)
    takes_short_windows: bool = eqx.field(static=True, default=False, kw_only=True)
    output_axes: ClassVar[tuple[str, ...]] = ("actions",)
    default_n_steps: ClassVar[int] = 6
    has_cheap_update = True
    value_networks = "q_network", "target_network"

    updates = setting_at("learner.updates")
    tau = setting_at("target.tau")
    target_period = setting_at("target.period")
    epsilon = setting_at("exploration.epsilon")
    hold_noise = setting_at("noise_hold.hold_noise")
    double = setting_at("td_target.double")

    @staticmethod
    def default_exploration() -> EpsilonGreedy:
        """That of `DQN`, if it is given no `epsilon`."""
        return EpsilonGreedy(LinearSchedule(1.0, 0.01, 2_500), waits=True)

    @property
    def q_network(self) -> Network:
        """The network that learns."""
        return self.learner.model

    @property
    def target_network(self) -> Network:
        """The copy of `q_network` that targets come from."""
        return self.target.model

    @property
    def priority_mix(self) -> Leaf:
        if self.sequences is None:
            return None
        return self.sequences.priority_mix

    @property
    def window(self) -> int:
        if self.sequences is None:
            return max(self.n_steps)
        return self.sequences.window(max(self.n_steps))

    def held_steps(self) -> int | Integer[Array, "..."]:
        return self.noise_hold.held_steps()

    def outputs(self, network: Network, obs: Obs, key: Key | None) -> Float[Array, "actions ..."]:
        """The output of `network` for each action. A key turns its noise on, if it has any."""
        return network_outputs(network, network_inputs(obs), key, self.output_axes)

    def atoms_of(self, outputs: Float[Array, "actions ..."]) -> Float[Array, " atoms"] | None:
        """The returns that `outputs` are the logits of, if they are logits.

        Logits have no unit, so a subclass that defines this also sets `value_networks = ()`.
        """
        return None

    def q_values(self, obs: Obs, memory: Memory = None) -> Float[Array, " actions"]:
        """The expected return of each action, legal or not, in one observation.

        A recurrent agent needs the `memory` that `step` would be given with it.
        """
        check_single(self, "q_values")
        values, _ = self._q_values(obs, memory, None)
        return values

    def _q_values(self, obs: Obs, memory: Memory, key: Key | None) -> tuple[Array, Memory]:
        network, obs, memory = recall(self.q_network, obs, memory, key)
        outputs = self.outputs(network, obs, key)
        return expected_values(outputs, self.atoms_of(outputs)), memory

    def start(self, *, key: Key) -> Memory:
        return first_memory(self.q_network)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        if not explore:
            check_single(self, "step")
            values, next_memory = self._q_values(obs, memory, None)
            return greedy(values, unmask(obs)[1]), next_memory, None
        noise_key, action_key = split(key)
        values, next_memory = self._q_values(obs, memory, noise_key)
        action = explored_action(self.exploration, values, obs, self.updates, action_key)
        if self.sequences is None:
            return action, next_memory, None
        return action, next_memory, self.sequences.store(memory)

    def update(self, batch: Batch, *, key: Key) -> tuple[Self, QInfo]:
        """One gradient step on the weighted mean loss of `batch`, and one tick of the target."""
        check_single(self, "update")
        windows, mask = windows_of(batch, self.window, self.takes_short_windows)
        limit = value_limit(jnp.where(mask, windows.reward, 0), self.gamma)

        def loss(network: Network) -> tuple[Scalar, QInfo]:
            each = self.losses(network, windows, mask, key)
            total = jnp.mean(batch.weights * each.losses)
            info = QInfo(
                each.priorities, total, each.q_value, td_error=each.td_error, value_limit=limit
            )
            info = info.with_metrics(**each.metrics)
            return self.with_aux_loss(total, info, each.network, each.steps, key)

        learner, info = self.descend(self.learner, loss)
        agent = replace(
            self,
            learner=learner,
            target=self.target.track(learner.model),
            exploration=self.exploration.after_update(windows, mask),
            noise_hold=self.noise_hold.after_update(first_steps(windows)),
        )
        return agent, info

    def losses(self, network: Network, windows: Transition, mask: Array, key: Key) -> Losses:
        """The loss of each window. Without a memory, only its first step is learned from."""
        if self.sequences is not None:
            return self.sequences.losses(self, network, windows, mask, key)

        def one(window: Transition, mask: Array, key: Key) -> StepLoss:
            key, online_key, target_key = split(key, 3)

            def estimate(obs: Obs) -> Estimates:
                online = self.outputs(self.q_network, obs, online_key)
                target = self.outputs(self.target_network, obs, target_key)
                return Estimates(obs, obs, online, target)

            return self.step_loss(network, window, mask, estimate, key)

        each = map_batch(one, windows, mask, key=key, shared_key=shares_noise(network))
        return Losses.of_steps(each, network, first_steps(windows))

    def step_loss(
        self,
        network: Network,
        window: Transition,
        mask: Array,
        estimate: Callable[[Obs], Estimates],
        key: Key,
    ) -> StepLoss:
        """The loss of a window's first step, summed over `n_steps`.

        `estimate` is given the window's observations, and values them without a gradient.
        """
        first = jax.tree.map(lambda x: x[0], window)
        now = estimate(first.obs)
        values = self.outputs(network, now.recalled, key)
        atoms = self.atoms_of(values)
        each = []
        for ahead in multi_n_step(window, self.gamma, mask, self.n_steps):
            later = estimate(ahead.next_obs)
            # What follows a termination may be anything, even NaN, and `0 * NaN` is NaN.
            has_ended = ahead.discount == 0
            sample = QSample(
                obs=now.obs,
                action=first.action,
                info=first.info,
                reward=ahead.reward,
                discount=ahead.discount,
                next_obs=later.obs,
                values=values,
                target_values=now.target,
                next_values=jnp.where(has_ended, 0, later.online),
                next_target_values=jnp.where(has_ended, 0, later.target),
                legal=_legal_in(now.obs, len(values)),
                next_legal=_legal_in(later.obs, len(values)),
                atoms=atoms,
                updates=self.updates,
            )
            each.append(self.sample_loss(sample, first.extras))
        return StepLoss.over_lengths(each)

    def sample_loss(self, sample: QSample, extras: Extras) -> StepLoss:
        """Applies the two terms. `extras` is what `step` stored with the step."""
        target = checked_target(self.td_target(sample), sample.value.shape, sample.atoms)
        # Without the fence, a CPU computes the target again in each of a dozen kernels.
        target = jax.tree.map(fence, detach(target, beside=sample.values))
        loss, metrics = checked_loss(self.td_loss(sample, target), (), "td_loss")
        (value,) = expected_values(sample.value[None], sample.atoms)
        return StepLoss(loss, value, jnp.abs(value - expected_return(target)), metrics)

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        if self.sequences is None and has_memory(self.q_network):
            raise ValueError(
                f"`q_network` has a memory, but {type(self).__name__} replays single steps. In its "
                "constructor, set `self.sequences = rl.SequenceReplay.of(q_network)`."
            )
        check_q_values(self, observation_space, action_space)


def _legal_in(obs: Obs, num_actions: int) -> Bool[Array, " actions"]:
    _, legal = unmask(obs)
    if legal is None:
        return jnp.ones(num_actions, bool)
    legal = jnp.asarray(legal, bool)
    return legal | ~legal.any()  # A soft maximum over no action would be infinite.


def check_q_values(agent: Tree, observation_space: Space, action_space: Space) -> None:
    """Refuses an agent whose `q_values` are not one for each of the space's actions."""
    actions = num_actions(action_space, type(agent).__name__)
    obs = zeros(observation_space)
    values = jax.eval_shape(lambda: agent.q_values(obs, first_memory(agent.q_network)))
    if len(values) != actions:
        raise ValueError(
            f"`q_network` values {len(values)} actions, but the environment has {actions}: build "
            "it from `env.action_space`."
        )
    check_mask(obs, action_space)


def network_outputs(network: Network, obs: Obs, key: Key | None, axes: tuple[str, ...]) -> Array:
    """`network(obs)`, checked to have `axes`."""
    outputs = call(network, obs, key=key)
    if jnp.ndim(outputs) != len(axes):
        raise ValueError(
            f"`q_network(obs)` must give an array [{', '.join(axes)}], got shape "
            f"{jnp.shape(outputs)}. `num_atoms` gives an `rl.QNetwork` an axis of atoms."
        )
    return outputs
