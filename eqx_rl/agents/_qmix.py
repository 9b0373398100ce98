"""QMIX and VDN: Q-learning for a team whose agents share one aim, and act apart."""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from ..backend._random import split
from ..core._calls import map_batch
from ..core._data import Batch, Transition, first_steps, unmask
from ..core._learner import Learner, Optimizer, Schedule, Target
from ..core._policy import Needs
from ..core._spaces import Space
from ..losses._td import (
    GreedyTarget,
    HuberLoss,
    QLoss,
    QSample,
    double_q_value,
    multi_n_step,
    take_action,
)
from ..networks._mixers import AbstractMixer
from ..networks._mlp import shares_noise
from ..networks._recall import with_readers
from ..networks._roles import ValueFunction
from ..support._arguments import as_coefficient, as_int32_leaf, as_n_steps
from ..support._tree import describe, replace, select
from ..support._types import Count, Counts, Key, Network, Networks, Number, Obs, Scalar, Tree
from ._exploration import AbstractExploration, NoiseHold, chosen_exploration
from ._learning import AuxLoss, as_aux_loss, checked_term, chosen_term, setting_at
from ._q_learning import AbstractQAgent, QInfo
from ._sequence_replay import Losses, RecalledWindows, SequenceReplay, StepLoss


class _MixerInput(NamedTuple):
    world: Obs
    active: Bool[Array, "... agents"]


@final
class QMIX(AbstractQAgent):
    """QMIX (Rashid et al., 2018) or, with a `SumMixer`, VDN (Sunehag et al., 2018).

    It goes in a `SharedTeam`. Each agent acts greedily on its own `Q(o_i, a_i)`. In training,
    `Q_tot = mixer(Q(o_1, a_1), ..., Q(o_n, a_n), world)` learns as the value of `DQN` does, from
    the mean of the agents' rewards. An agent that has left gives the mixer 0.

    Args:
        q_network: One agent's network, as for `DQN`. It may have a memory.
        mixer: A `MonotonicMixer`, a `SumMixer`, or an `AbstractMixer` of your own.
        gamma: The discount. It is lower than DQN's, with which it was unsteady on simple_spread.
        n_steps: As for `DQN`, but 1 by default. A longer return blames an action for the random
            ones that any of the agents took after it.
        td_loss: `td_loss(sample, target)`, in place of `HuberLoss(huber_delta)`. The `QSample` is
            the team's, and has the values of only one action: those that the mixer gave.
        aux_loss: `aux_loss((q_network, mixer), transitions, key)`. The observations and actions
            have an agent axis after the batch's.

    The other arguments are as for `DQN`.

    Example:
        ```python
        q_network = rl.QNetwork(env.observation_space, env.action_space, key=key)
        vdn = rl.SharedTeam(rl.QMIX(q_network, rl.SumMixer()), 3)
        actions = vdn.act(jnp.zeros((3, 4)), key=key)  # [3]
        ```
    """

    huber_delta = setting_at("td_loss.huber_delta")
    # An agent's values are no returns, and the mixer decides their unit.
    value_networks = ()

    def __init__(
        self,
        q_network: ValueFunction,
        mixer: AbstractMixer,
        *,
        learning_rate: Schedule = 5e-4,
        gamma: Number = 0.95,
        n_steps: Counts = 1,
        epsilon: Schedule | None = None,
        hold_noise: Count = 64,
        double: bool = True,
        huber_delta: Number | None = None,
        tau: Number = 1.0,
        target_period: Number = 50,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        exploration: AbstractExploration | None = None,
        td_loss: QLoss | None = None,
        aux_loss: AuxLoss | None = None,
        sequence_length: Count | None = None,
        burn_in: Count | None = None,
        stride: Count | None = None,
        priority_mix: Number | None = None,
    ):
        if not isinstance(mixer, AbstractMixer):
            raise TypeError(
                "`mixer` must be an `rl.MonotonicMixer`, an `rl.SumMixer` or another "
                f"`rl.AbstractMixer`, got {describe(mixer)}."
            )
        self.learner = Learner(
            (q_network, mixer),
            learning_rate=learning_rate,
            optimizer=optimizer,
            max_grad_norm=max_grad_norm,
        )
        self.aux_loss = as_aux_loss(aux_loss)
        self.target = Target(
            self.learner.model, tau=tau, period=as_int32_leaf(target_period, "target_period")
        )
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.n_steps = as_n_steps(n_steps)
        self.takes_short_windows = False
        self.exploration = chosen_exploration(
            exploration, epsilon, default=self.default_exploration()
        )
        self.noise_hold = NoiseHold(hold_noise)
        self.td_target = GreedyTarget(double)
        self.td_loss = chosen_term(
            td_loss, "td_loss(sample, target)", HuberLoss, huber_delta=huber_delta
        )
        self.sequences = SequenceReplay.of(
            q_network, sequence_length, burn_in, stride, priority_mix
        )

    @property
    def q_network(self) -> Network:
        return self.learner.model[0]

    @property
    def target_network(self) -> Network:
        return self.target.model[0]

    @property
    def mixer(self) -> AbstractMixer:
        """The mixer, as trained so far."""
        return self.learner.model[1]

    @property
    def needs(self) -> Needs:
        return Needs(central_critic=self.mixer.reads_world, whole_team=True)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        """Its `aux_loss` takes the steps of a whole team, so the team tries that out."""
        self.check_networks(observation_space, action_space)

    def update(self, batch: Batch, *, key: Key) -> tuple["QMIX", QInfo]:
        """One gradient step, on the batch `[batch, window, agents]` that its team passes on."""
        return super().update(replace(batch, items=_as_one(batch.items)), key=key)

    def losses(self, network: Networks, windows: Transition, mask: Array, key: Key) -> Losses:
        if self.sequences is None:
            each = self._row_losses(network, windows, windows, mask, key)
            return Losses.of_steps(each, network, first_steps(windows))
        online_key, target_key, key = split(key, 3)
        sequences = self.sequences
        online = _recalled(sequences, network[0], self.q_network, windows, mask, online_key)
        frozen = self.target_network
        target = _recalled(sequences, frozen, frozen, windows, mask, target_key)
        each = self._row_losses(network, online.windows, target.windows, online.mask, key)
        each = jax.tree.map(online.by_sequence, each)
        steps = first_steps(online.windows)
        return sequences.summed_up(each, online.is_real, mask, with_readers(network), steps)

    def _row_losses(
        self, networks: Networks, windows: Transition, targets: Transition, mask: Array, key: Key
    ) -> StepLoss:
        """The loss of each window's first step. `targets` is how the target sees those windows."""

        def one(window: Transition, target: Transition, mask: Array, key: Key) -> StepLoss:
            first = jax.tree.map(lambda x: x[0], window)
            key, next_key = split(key)
            q_network, mixer = with_readers(networks)
            values = jax.vmap(take_action)(self._each(q_network, first.obs, key), first.action)
            value = _mixed(mixer, values, first.critic_obs)
            target_value = self._target_value(jax.tree.map(lambda x: x[0], target), key)
            successors = window.next_obs, target.next_obs, window.next_critic_obs
            window = replace(window, next_obs=successors)
            each = []
            for ahead in multi_n_step(window, self.gamma, mask, self.n_steps):
                next_obs, next_target_obs, inputs = ahead.next_obs
                next_value = self._next_value(next_obs, next_target_obs, inputs, next_key)
                next_value = jnp.where(ahead.discount == 0, 0, next_value)
                sample = QSample(
                    obs=first.obs,
                    action=jnp.int32(0),
                    info=first.info,
                    reward=ahead.reward,
                    discount=ahead.discount,
                    next_obs=next_obs,
                    values=value[None],
                    target_values=target_value[None],
                    next_values=next_value[None],
                    next_target_values=next_value[None],
                    legal=jnp.ones(1, bool),
                    next_legal=jnp.ones(1, bool),
                    atoms=None,
                    updates=self.updates,
                )
                each.append(self.sample_loss(sample, first.extras))
            return StepLoss.over_lengths(each)

        shared_key = shares_noise(networks)
        return map_batch(one, windows, targets, mask, key=key, shared_key=shared_key)

    def _each(self, q_network: Network, obs: Obs, key: Key) -> Float[Array, "agents actions"]:
        return jax.vmap(lambda obs: self.outputs(q_network, obs, key))(obs)

    def _target_value(self, step: Transition, key: Key) -> Scalar:
        """The target's value of the actions that were taken."""
        network, mixer = with_readers(self.target.model)
        values = jax.vmap(take_action)(self._each(network, step.obs, key), step.action)
        return _mixed(mixer, values, step.critic_obs)

    def _next_value(self, obs: Obs, target_obs: Obs, inputs: _MixerInput, key: Key) -> Scalar:
        """The target's value of the agents' greedy actions, which are the team's best."""
        online_key, target_key = split(key)
        target_network, target_mixer = with_readers(self.target.model)
        target = self._each(target_network, target_obs, target_key)
        if self.double:
            chooser = self._each(with_readers(self.q_network), obs, online_key)
        else:
            chooser = target
        _, legal = unmask(obs)
        return _mixed(target_mixer, jax.vmap(double_q_value)(chooser, target, legal), inputs)


def _mixed(mixer: AbstractMixer, values: Float[Array, " agents"], inputs: _MixerInput) -> Scalar:
    return checked_term(mixer(jnp.where(inputs.active, values, 0), inputs.world), (), "mixer")


def _as_one(steps: Transition) -> Transition:
    """The agents' steps `[batch, window, agents]` as those of one player, `[batch, window]`."""
    if steps.reward.ndim != 3:
        raise ValueError(
            "QMIX learns from windows of whole teams. Put it in an `rl.SharedTeam`, and give that "
            "a batch of the steps from its `experience`."
        )

    def inputs(critic_obs: Obs, active: Array | None) -> _MixerInput:
        if active is None:
            active = jnp.ones(steps.reward.shape, bool)
        if critic_obs is None:
            return _MixerInput(None, active)
        return _MixerInput(jax.tree.map(lambda x: x[:, :, 0], critic_obs["world"]), active)

    return replace(
        steps,
        obs=_blank_unless(steps.active, steps.obs),
        reward=steps.reward.mean(2),
        next_obs=_blank_unless(steps.next_active, steps.next_obs),
        terminated=steps.terminated[:, :, 0],
        truncated=steps.truncated[:, :, 0],
        active=None,
        next_active=None,
        critic_obs=inputs(steps.critic_obs, steps.active),
        next_critic_obs=inputs(steps.next_critic_obs, steps.next_active),
    )


def _blank_unless(active: Array | None, obs: Obs) -> Obs:
    """What an absent agent sees may be anything, and must not reach the gradient."""
    if active is None:
        return obs

    def one(is_active: Array, obs: Obs) -> Obs:
        return select(is_active, obs, jax.tree.map(jnp.zeros_like, obs))

    return jax.vmap(jax.vmap(jax.vmap(one)))(active, obs)


def _recalled(
    sequences: SequenceReplay,
    network: Network,
    constant: Network,
    windows: Transition,
    mask: Array,
    key: Key,
) -> RecalledWindows:
    """`sequences.recalled_windows`, with a memory for each agent."""

    def of_agent(obs: Obs, next_obs: Obs, extras: Tree) -> RecalledWindows:
        own = replace(windows, obs=obs, next_obs=next_obs, extras=extras)
        return sequences.recalled_windows(network, constant, own, mask, key)

    each = jax.vmap(of_agent, in_axes=2)(windows.obs, windows.next_obs, windows.extras)
    observations = each.windows.obs, each.windows.next_obs
    obs, next_obs = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), observations)
    common = jax.tree.map(lambda x: x[0], each)
    return common._replace(windows=replace(common.windows, obs=obs, next_obs=next_obs))
