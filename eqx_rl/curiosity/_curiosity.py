"""The wrapper that adds a bonus for novelty to an agent's rewards."""

import dataclasses
import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Bool, Float

from ..agents._base import AbstractAgent, AbstractReplayAgent, Collect
from ..agents._exploration import epsilon_greedy
from ..agents._learning import UpdateMetrics, checked_term
from ..agents._wrapper import AbstractAgentWrapper
from ..backend._random import split
from ..core._calls import check_single, extra_key
from ..core._data import Batch, Transition, stand_ins, unmask, with_finite_ends
from ..core._env import Spaces
from ..core._info import info_read_by
from ..core._policy import Decision, Memory, Needs
from ..core._rollout import example_transition
from ..core._spaces import Discrete, Space
from ..core._sums import mean_where
from ..support._arguments import as_coefficient, as_optional_count
from ..support._tree import as_arrays, conform, copy, default_float, describe, replace, select
from ..support._types import Coefficient, Count, Flag, Key, Number, Obs, Scalar, Tree, UpdateReport
from ._bonus import AbstractBonus
from ._guidance import Guidance

_MINIBATCHES = 32  # Of a rollout.
_LEAST_MINIBATCH = 32
_REPLAYED_STEPS = 64
_REPLAY_SMOOTHING = 0.05
_HORIZON = 100  # The steps whose mean bonus makes up a return.
_NEW_SHARE = 1 / 40  # The most of the steps that may count as wholly new.
_LEAST_FADE = 1e-4
_RANDOM_SHARE = 0.3
_RANDOM_PATIENCE = 1_000


@final
class Curiosity(AbstractAgentWrapper):
    """An agent that learns from its rewards and from a bonus for novelty.

    A step earns `weight * max_return` times its novelty less the mean novelty. Without the mean,
    the bonus would pay for putting off an episode's end, and so for avoiding a goal. Rewards and
    bonuses are then divided so that values stay in the agent's usual range; the guide has the
    formula. At first the bonus outweighs any cost of searching. It dies away as the steps become
    familiar, and as the task's own rewards begin to guide the agent.

    The buffer, the history and `evaluate` keep the task's own rewards. `history.metrics["bonus"]`
    is the mean size of the bonus in the agent's units, and `"novelty"` the mean novelty.

    A replayed step's lifelong bonus is computed afresh. An episodic one depends on all the steps
    before, so the buffer stores it. Beside a replay agent, an episodic bonus therefore does not
    learn, and what is stored stays true.

    Args:
        agent: The agent inside. Put `ScaledRewards` around the two, as a preset does.
        bonus: An `AbstractBonus`, or several whose product is the novelty.
        max_return: The size of the largest returns that it is given: that of the `ScaledRewards`.
        weight: What a wholly new step is worth, in such returns.
        patience: After `g` guiding steps, the bonus is multiplied by `(1 + g / patience)**-2`, but
            by no less than 0.0001. With `jnp.inf` it never is. A step guides if its reward is above
            0, ends a steady cost, or is shaped.
        num_actions: For a replay agent, the size of its `Discrete` action space. If it is given,
            the agent explores at random in a further 30% of its steps, and half as often once
            `g` is 1,000 times `patience`. A greedy agent without a memory cannot follow an episodic
            bonus by itself, and walks in circles. Where every step costs, it learns not to, and
            this is left out.

    Example:
        ```python
        agent = rl.DQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        agent = rl.Curiosity(agent, rl.RND(env.observation_space, key=key), max_return=20)
        agent = rl.ScaledRewards(agent, max_return=20, by="largest")
        ```
    """

    bonuses: tuple[AbstractBonus, ...]
    weight: Coefficient
    patience: Coefficient
    _max_return: Coefficient
    _mean_novelty: Float[Array, "*members"]
    guidance: Guidance
    _memories: tuple[Memory, ...]  # Of each bonus, in each environment.
    num_actions: int | None = eqx.field(static=True)

    def __init__(
        self,
        agent: AbstractAgent,
        bonus: AbstractBonus | Sequence[AbstractBonus],
        *,
        max_return: Number = 10.0,
        weight: Number = 200.0,
        patience: Number = 1.0,
        num_actions: Count | None = None,
    ):
        self.agent = copy(agent)
        self.__check_init__()
        check_single(agent, "Curiosity")
        if agent.needs.agents:
            raise TypeError("Each agent of a team is curious for itself: wrap them, not the team.")
        if agent.needs.position:
            raise TypeError(
                "In a game of two players, one's bonus would be the other's loss. A search "
                "explores by itself: leave the curiosity out."
            )
        bonuses: Tree = tuple(bonus) if isinstance(bonus, list | tuple) else (bonus,)
        if not bonuses or not all(isinstance(x, AbstractBonus) for x in bonuses):
            raise TypeError(
                "The bonus must be an `rl.RND`, an `rl.E3B` or another `rl.AbstractBonus`, or a "
                f"list of those. Got {describe(bonus)}."
            )
        self.bonuses = tuple(map(copy, bonuses))
        self.weight = as_coefficient(weight, "weight")
        self.patience = as_coefficient(patience, "patience", low=1e-30)
        self._max_return = as_coefficient(max_return, "max_return", low=1e-30)
        self.num_actions = as_optional_count(num_actions, "num_actions")
        if num_actions is not None and not self._replays:
            raise ValueError(
                "An on-policy agent must take its own actions, so leave `num_actions` out."
            )
        self._mean_novelty = jnp.ones(())
        self.guidance = Guidance()
        self._memories = self._first_memories(1)

    def _first_memories(self, num_envs: int) -> tuple[Memory, ...]:
        def first(bonuses: tuple[AbstractBonus, ...]) -> tuple[Memory, ...]:
            memories = tuple(as_arrays(x.start()) for x in bonuses)
            return jax.tree.map(lambda x: jnp.repeat(x[None], num_envs, 0), memories)

        for _ in self.population_shape:  # A `Team` holds a stack of wrappers.
            first = eqx.filter_vmap(first)
        return first(self.bonuses)

    @property
    def _is_episodic(self) -> bool:
        return any(memory is not None for memory in self._memories)

    @property
    def _replays(self) -> bool:
        return isinstance(self.unwrapped, AbstractReplayAgent)

    def for_num_envs(self, num_envs: int) -> "Curiosity":
        agent = self.agent.for_num_envs(num_envs)
        return replace(self, agent=agent, _memories=self._first_memories(num_envs))

    def with_episodes_ended(self, where: Flag | bool = True) -> "Curiosity":
        wrapper = replace(self, agent=self.agent.with_episodes_ended(where))
        if not self._is_episodic:
            return wrapper
        first = self._first_memories(self._num_envs)
        return replace(wrapper, _memories=select(where, first, self._memories))

    @property
    def _num_envs(self) -> int:
        return jax.tree.leaves(self._memories)[0].shape[len(self.population_shape)]

    @property
    def needs(self) -> Needs:
        return dataclasses.replace(self.agent.needs, novelty=self._is_episodic and self._replays)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        action, memory, extras = self.agent.step(obs, memory, key=key, explore=explore)
        if not explore or self.num_actions is None:
            return action, memory, extras
        chance = _RANDOM_SHARE / (1 + self.guidance.count / (_RANDOM_PATIENCE * self.patience))
        chance = jnp.where(self.guidance.has_free_step, chance, 0)
        chosen = jax.nn.one_hot(action, self.num_actions)
        _, legal = unmask(obs)
        action = epsilon_greedy(chosen, chance, legal, key=extra_key(key, "curiosity"))
        return action, memory, extras

    def episodic_bonus(self, steps: Transition) -> Array | None:
        if not self._is_episodic:
            return None
        return self._through_episodes(steps)[0]

    def _through_episodes(self, steps: Transition) -> tuple[Array, tuple[Memory, ...]]:
        """The episodic novelty of new steps `[steps, envs]`, and the memories after them."""
        if steps.reward.shape[1:] != (self._num_envs,):
            raise ValueError(
                f"An episodic bonus has a memory for each of {self._num_envs} environments, but "
                f"was given steps of shape {steps.reward.shape}. In a loop of your own, "
                "use `agent.for_num_envs(num_envs)`, and give it steps `[steps, envs]`."
            )

        def one(memories: tuple[Memory, ...], step: Transition) -> tuple[Tree, Scalar]:
            novelty = jnp.ones((), default_float())
            following = list(memories)
            for i, (bonus, memory) in enumerate(zip(self.bonuses, memories)):
                if memory is not None:
                    factor, memory = _checked_step(bonus, step, memory)
                    novelty *= factor
                    has_ended = step.terminated | step.truncated
                    following[i] = select(has_ended, as_arrays(bonus.start()), memory)
            return tuple(following), novelty

        memories, novelty = jax.lax.scan(jax.vmap(one), self._memories, with_finite_ends(steps))
        return novelty, memories

    def _novelty(self, steps: Transition) -> Array:
        """The product of the lifelong bonuses and of any episodic novelty that `steps` have."""

        def one(step: Transition) -> Scalar:
            novelty = step.novelty if self._is_episodic else jnp.ones((), default_float())
            for bonus, memory in zip(self.bonuses, self._memories):
                if memory is None:
                    novelty *= _checked_step(bonus, step, None)[0]
            return novelty

        return jax.vmap(one)(_flat(steps)).reshape(steps.reward.shape)

    def observe(self, transitions: Transition) -> "Curiosity":
        guidance = self.guidance.after_collecting(transitions)
        if not self._replays:  # The update on these steps has moved the memories on.
            return replace(self, agent=self.agent.observe(transitions), guidance=guidance)
        memories = self._memories
        if self._is_episodic:
            shape = (-1, self._num_envs)
            steps = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), transitions)
            novelty, memories = self._through_episodes(steps)
            transitions = replace(transitions, novelty=novelty.ravel())
        # A learned model takes the scale of its rewards from these, so they need their bonus.
        _, rewarded, _ = self._rewarded(transitions, _active(transitions), 0.0)
        agent = self.agent.observe(rewarded)
        return replace(self, agent=agent, guidance=guidance, _memories=memories)

    def update(self, experience: Batch | Transition | Collect, *, key: Key) -> tuple[Tree, ...]:
        """Updates the agent on rewards with their bonus, and then the bonus on those steps."""
        inner: Tree = self.agent
        rest = []
        if isinstance(experience, Batch):
            steps = experience.items
            is_real = _is_real(experience)
            if self._is_episodic and steps.novelty is None:
                raise ValueError(
                    "These steps lack their episodic bonus, which is stored as they are collected. "
                    "Build the buffer from `rl.example_transition(env, agent)`, or use `rl.RND`."
                )
            wrapper, rewarded, metrics = self._rewarded(steps, is_real, _REPLAY_SMOOTHING)
            agent, info = inner.update(replace(experience, items=rewarded), key=key)
        elif isinstance(experience, Transition):
            steps = experience
            is_real = _active(steps)
            wrapper, rewarded, metrics = self._rewarded_rollout(steps)
            agent, info = inner.update(rewarded, key=key)
        else:

            def collect(policy: Tree) -> tuple[Transition, Tree]:
                steps, rest = experience(replace(self, agent=policy))
                wrapper, rewarded, metrics = self._rewarded_rollout(steps)
                state = wrapper._mean_novelty, wrapper._memories, wrapper.guidance
                return rewarded, (rest, jax.lax.stop_gradient((steps, state, metrics)))

            agent, info, (carry, (steps, state, metrics)) = inner.update(collect, key=key)
            wrapper = replace(self, _mean_novelty=state[0], _memories=state[1], guidance=state[2])
            is_real = _active(steps)
            rest = [carry]
        bonuses = self._trained(_flat(steps), is_real.ravel(), extra_key(key, "curiosity"))
        return replace(wrapper, agent=agent, bonuses=bonuses), _reported(info, metrics), *rest

    def _rewarded_rollout(self, steps: Transition) -> tuple["Curiosity", Transition, Tree]:
        wrapper = self
        if self._is_episodic:
            novelty, memories = self._through_episodes(steps)
            steps = replace(steps, novelty=novelty)
            wrapper = replace(self, _memories=memories)
        return wrapper._rewarded(steps, _active(steps), 1.0)

    def _rewarded(
        self, steps: Transition, is_real: Bool[Array, "..."], smoothing: float
    ) -> tuple["Curiosity", Transition, Tree]:
        """The wrapper with its new mean novelty, the steps with their bonus, and the metrics."""
        novelty = jnp.where(is_real, self._novelty(steps), 0)
        latest = jax.lax.stop_gradient(mean_where(novelty, is_real))
        mean = (1 - smoothing) * self._mean_novelty + smoothing * latest
        guidance = self.guidance.after_sampling(jax.lax.stop_gradient(steps.reward), is_real)
        fade = jnp.maximum((1 + guidance.count / self.patience) ** -2, _LEAST_FADE)
        weight = self.weight * fade * _NEW_SHARE / jnp.maximum(mean, _NEW_SHARE)
        divisor = 1 + _HORIZON * weight * mean
        bonus = weight * self._max_return * (novelty - mean) / divisor
        bonus = jnp.where(is_real, bonus, 0)  # A team's reward counts agents that have left too.
        rewarded = replace(steps, reward=steps.reward / divisor + bonus, novelty=None)
        metrics = {"bonus": mean_where(jnp.abs(bonus), is_real), "novelty": latest}
        return replace(self, _mean_novelty=mean, guidance=guidance), rewarded, metrics

    def _trained(
        self, steps: Transition, is_real: Bool[Array, " steps"], key: Key
    ) -> tuple[AbstractBonus, ...]:
        """The bonuses after a pass over a rollout, or after one minibatch of replayed steps."""
        order_key, key = split(key)
        rows = stand_ins(is_real)[jr.permutation(order_key, len(is_real))]
        if self._replays:
            rows = rows[None, :_REPLAYED_STEPS]
        else:
            count = min(_MINIBATCHES, math.ceil(len(rows) / _LEAST_MINIBATCH))
            rows = rows[: len(rows) // count * count].reshape(count, -1)

        def learn(bonuses: tuple[AbstractBonus, ...], rows: Array, key: Key) -> Tree:
            minibatch = jax.tree.map(lambda x: x[rows], steps)
            keys = split(key, len(bonuses))
            return tuple(
                bonus if self._replays and memory is not None else bonus.update(minibatch, key=key)
                for bonus, memory, key in zip(bonuses, self._memories, keys)
            )

        arrays, static = eqx.partition(self.bonuses, eqx.is_array)

        def body(arrays: Tree, x: tuple[Array, Key]) -> tuple[Tree, None]:
            return eqx.filter(learn(eqx.combine(arrays, static), *x), eqx.is_array), None

        arrays, _ = jax.lax.scan(body, arrays, (rows, split(key, len(rows))))
        return eqx.combine(arrays, static)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self.agent.check_spaces(observation_space, action_space)
        count = action_space.n if isinstance(action_space, Discrete) else None
        if self.num_actions not in (None, count):
            raise ValueError(
                f"`num_actions` is {self.num_actions}, but the actions are {action_space}. Give "
                "the `n` of a `Discrete` space, or leave it out."
            )
        step = example_transition(Spaces(observation_space, action_space))
        step = replace(step, info=dict.fromkeys(info_read_by(self.bonuses), step.reward) or None)
        for bonus in self.bonuses:
            try:
                eqx.filter_eval_shape(_checked_step, bonus, step, as_arrays(bonus.start()))
            except (TypeError, ValueError) as error:
                error.add_note(
                    "Build a bonus on the spaces of the agent that it is for. To a preset, "
                    "pass its class, as in `curiosity=rl.RND`."
                )
                raise


def _checked_step(bonus: AbstractBonus, step: Transition, memory: Memory) -> tuple[Scalar, Memory]:
    result: Tree = bonus.step(step, memory)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(
            f"`{type(bonus).__name__}.step` must return `(novelty, memory)`, got "
            f"{describe(result)}. A lifelong bonus gives `None` as its memory."
        )
    novelty = checked_term(result[0], (), f"{type(bonus).__name__}.step")
    return novelty, conform(result[1], memory, "memory")


def _flat(steps: Transition) -> Transition:
    """`steps` for a bonus: with one leading axis, and without the extras, which may lack those."""
    steps = with_finite_ends(steps)
    axes = steps.reward.ndim
    size = steps.reward.size
    return jax.tree.map(lambda x: x.reshape(size, *x.shape[axes:]), replace(steps, extras=None))


def _active(steps: Transition) -> Bool[Array, "..."]:
    if steps.active is None:
        return jnp.ones(steps.reward.shape, bool)
    return steps.active


def _is_real(batch: Batch) -> Bool[Array, "..."]:
    steps = batch.items
    mask = jnp.expand_dims(batch.mask, range(batch.mask.ndim, steps.reward.ndim))  # For a team.
    return _active(steps) & mask


def _reported(info: UpdateReport, metrics: Tree) -> UpdateReport:
    if not isinstance(info, UpdateMetrics):
        raise TypeError(
            "`Curiosity` adds its metrics to the report of the agent's update, which must be an "
            f"`rl.UpdateMetrics`: derive {type(info).__name__} from that."
        )
    return info.with_metrics(**metrics)
