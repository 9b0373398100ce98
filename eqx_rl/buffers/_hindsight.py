"""Replay with other goals than those that were pursued."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike

from ..backend._random import fused, random_index, split
from ..core._calls import extra_key
from ..core._data import Batch, StoredMemory, Transition, first_steps, remask, unmask
from ..core._sums import mean_where
from ..support._arguments import as_coefficient
from ..support._functions import as_function
from ..support._tree import conform, describe, first_difference, replace, select
from ..support._types import Coefficient, Count, Flag, Items, Key, Number, Obs, Scalar, Tree
from ._base import AbstractBuffer, SlotsAndWeights
from ._episodes import EpisodeIndex
from ._ring import Ids, Ring

RewardOf: TypeAlias = Callable[[Tree, Tree], Tree]
"""`reward_of(achieved, desired) -> (reward, terminated)`, for one step."""

_ACHIEVED = "achieved_goal"
_DESIRED = "desired_goal"
_COMPARED_STEPS = 512


@final
class HindsightBuffer(AbstractBuffer):
    """A buffer whose samples pursue goals that were reached later (Andrychowicz et al., 2017).

    A relabelled sample gets, as its `"desired_goal"`, the `"achieved_goal"` after its own step or
    a later stored one of its episode, drawn uniformly. All of a window's steps in that episode get
    the same goal, with its rewards and terminations. Where the old goal ended the episode and the
    new one does not, the step counts as truncated. Any other termination, such as a fall, stays.

    Args:
        buffer: The uniform or prioritized buffer inside, which may hold steps already. Its
            observations are dicts with the keys `"achieved_goal"` and `"desired_goal"`.
        reward_of: `reward_of(achieved, desired) -> (reward, terminated)`, for one step, in JAX.
            `train` refuses one that disagrees with the environment about the true goal.
        share: The probability that a sample is relabelled: `k / (k + 1)` for the paper's `k`.

    Example:
        ```python
        def reward_of(achieved, desired):
            reached = jnp.linalg.norm(achieved - desired) < 0.05
            return reached - 1.0, reached


        obs = dict.fromkeys(["observation", "achieved_goal", "desired_goal"], jnp.zeros(2))
        example = rl.Transition(obs, 0, 0.0, obs, False, False)
        buffer = rl.HindsightBuffer(rl.ReplayBuffer(example, 1_000), reward_of)
        ```
    """

    buffer: AbstractBuffer
    reward_of: Tree
    share: Coefficient
    _index: EpisodeIndex

    def __init__(self, buffer: AbstractBuffer, reward_of: RewardOf, *, share: Number = 0.8):
        if not isinstance(buffer, AbstractBuffer) or isinstance(buffer, HindsightBuffer):
            raise TypeError(
                f"`buffer` must be one such as `rl.ReplayBuffer`, got {describe(buffer)}."
            )
        buffer._ring.check_single()
        self.buffer = buffer
        self.reward_of = as_function(reward_of, "f(achieved, desired)")
        self.share = as_coefficient(share, "share", high=1.0)
        goal = _goal_of(buffer._ring)
        jax.eval_shape(lambda goal: _outcome(reward_of, goal, goal), goal)
        self._index = EpisodeIndex(buffer._ring)

    @property
    def _ring(self) -> Ring:
        return self.buffer._ring

    def _write(self, items: Items) -> "HindsightBuffer":
        buffer = self.buffer._write(items)
        index = self._index.add(buffer._ring, jnp.logical_or(items.terminated, items.truncated))
        return replace(self, buffer=buffer, _index=index)

    def _end_episodes(self, where: ArrayLike = True) -> "HindsightBuffer":
        index = self._index.ended(jnp.asarray(where))
        return replace(self, buffer=self.buffer._end_episodes(where), _index=index)

    def _with_ring(self, ring: Ring) -> "HindsightBuffer":
        return replace(self, buffer=self.buffer._with_ring(ring), _index=EpisodeIndex(ring))

    def _disagreement(self) -> tuple[Scalar, Array, Array]:
        """Compares `reward_of`, for the true goal, with the newest steps.

        Returns the share that differ, and the `[reward, terminated]` of each side for one of them.
        """
        ring = self._ring
        ages = jnp.arange(min(_COMPARED_STEPS, ring.capacity), dtype=jnp.int32)
        steps = ring.read((ring.cursor - 1 - ages) % ring.capacity, None)[0]
        goals = unmask(steps.next_obs)[0][_ACHIEVED], unmask(steps.obs)[0][_DESIRED]
        reward, is_reached = jax.vmap(functools.partial(_outcome, self.reward_of))(*goals)
        # An end that is not at the goal, such as a fall, may have a penalty of its own.
        counts = (ages < ring.size) & (is_reached | ~steps.terminated)
        is_close = jnp.isclose(reward, steps.reward, rtol=1e-3, atol=1e-4)
        differs = counts & (~is_close | (is_reached & ~steps.terminated))
        sides = (reward, is_reached), (steps.reward, steps.terminated)
        given, stored = (jnp.array([x[differs.argmax()] for x in side], float) for side in sides)
        return mean_where(differs.astype(reward.dtype), counts), given, stored

    def _draw(self, batch_size: int, key: Key) -> SlotsAndWeights:
        return self.buffer._draw(batch_size, key)

    def _prioritize(self, ids: Ids, errors: Array, where: Array) -> "HindsightBuffer":
        return replace(self, buffer=self.buffer._prioritize(ids, errors, where))

    def sample(self, batch_size: Count, *, key: Key, window: Count | None = None) -> Batch:
        """The sample of the buffer inside, with some goals replaced."""
        batch = self.buffer.sample(batch_size, key=key, window=window)
        ring = self._ring
        slots = batch.ids.slot
        coin_key, step_key = split(extra_key(key, "hindsight"))
        later = self._index.later_steps(ring, slots)
        ahead = random_index(step_key, later + 1, slots.shape)
        futures = ring.read((slots + ahead * ring.width) % ring.capacity, None)[0]
        goals = unmask(futures.next_obs)[0][_ACHIEVED]
        is_chosen = jr.uniform(fused(coin_key), slots.shape) < self.share
        if window is None:
            windows = jax.tree.map(lambda x: x[:, None], batch.items)
        else:
            windows = batch.items
        # Where its mask is false, a window repeats the newest step.
        is_own = jnp.cumsum(batch.mask.reshape(len(slots), -1), 1) <= later[:, None] + 1
        each = jax.vmap(jax.vmap(self._relabelled, (0, None, 0)))
        windows = each(windows, goals, is_chosen[:, None] & is_own)
        return replace(batch, items=first_steps(windows) if window is None else windows)

    def _relabelled(self, step: Transition, goal: Obs, is_chosen: Flag) -> Transition:
        seen = unmask(step.next_obs)[0]
        reward, is_reached = _outcome(self.reward_of, seen[_ACHIEVED], goal)
        was_reached = _outcome(self.reward_of, seen[_ACHIEVED], unmask(step.obs)[0][_DESIRED])[1]
        terminated = is_reached | (step.terminated & ~was_reached)
        new = replace(
            step,
            obs=_with_goal(step.obs, goal),
            next_obs=_with_goal(step.next_obs, goal),
            reward=reward.astype(step.reward.dtype),
            terminated=terminated,
            truncated=step.truncated | (step.terminated & ~terminated),
        )
        return select(is_chosen, new, step)


def _with_goal(obs: Obs, goal: Obs) -> Obs:
    return remask({**unmask(obs)[0], _DESIRED: goal}, obs)


def _outcome(reward_of: RewardOf, achieved: Obs, desired: Obs) -> tuple[Scalar, Flag]:
    outcome = reward_of(achieved, desired)
    if not isinstance(outcome, tuple | list) or len(outcome) != 2 or any(map(jnp.shape, outcome)):
        raise TypeError(
            "`reward_of(achieved, desired)` must give two scalars, `(reward, terminated)`, got "
            f"{eqx.tree_pformat(outcome)}. If reaching a goal ends nothing, give `(reward, False)`."
        )
    return jnp.asarray(outcome[0], float), conform(outcome[1], jnp.array(False), "terminated")


def _goal_of(ring: Ring) -> Obs:
    """The shapes of a goal."""
    example = ring.example
    if isinstance(example, Transition):
        obs = unmask(example.obs)[0]
    else:
        obs = example
    if not isinstance(obs, Mapping) or not {_ACHIEVED, _DESIRED} <= obs.keys() or obs is example:
        raise ValueError(
            f'Hindsight needs transitions whose observation is a dict with "{_ACHIEVED}" and '
            f'"{_DESIRED}", got {describe(obs)}. `rl.MapObs` can make one.'
        )
    if difference := first_difference(obs[_ACHIEVED], obs[_DESIRED]):
        raise ValueError(
            "The achieved goal{} is {}, but the desired one {}: give them the same space.".format(
                *difference
            )
        )
    if not jnp.issubdtype(example.reward.dtype, jnp.floating):
        raise TypeError("The buffer's rewards are integers: build it with a reward such as `0.0`.")
    if isinstance(example.extras, StoredMemory):
        raise ValueError(
            "A stored memory has seen the old goal, so hindsight cannot go with a recurrent agent. "
            "Put a history into the observation instead."
        )
    return obs[_DESIRED]
