"""Observation statistics that travel with an agent."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..core._calls import check_single
from ..core._data import Transition
from ..core._learner import LinearSchedule
from ..core._policy import Decision, Memory
from ..core._spaces import Box, Discrete, Space, flatten_space, zeros
from ..core._sums import Moments
from ..core._weights import Frozen
from ..networks._encoder import Encoder
from ..networks._recall import has_memory
from ..support._arguments import as_coefficient
from ..support._tracing import is_traced
from ..support._tree import TreeDef, conform, copy, holds, replace
from ..support._types import Coefficient, Key, Leaf, Number, Obs, Tree
from ._base import AbstractAgent, AbstractReplayAgent
from ._task_units import VALUE_METHODS, OnRawObservations
from ._wrapper import AbstractAgentWrapper

_METHODS = VALUE_METHODS | {"prior_action"}
_NETWORKS = """actor critic critics q_network representation target_actor target_critics
target_network value_network""".split()  # noqa: SIM905
_ON_OBSERVATIONS = _METHODS.union(_NETWORKS)
# What may be a function, but of no observation.
_FUNCTIONS = """advantages aux_loss clip entropy_weight epsilon exploration exploration_noise
learning_rate policy_loss prediction_loss td_loss td_target value_clip value_loss
""".split()  # noqa: SIM905


@final
class _Statistics(eqx.Module):
    """The moments of each part of a space that is normalised. Values have `leading` axes."""

    _moments: tuple[Moments | None, ...]
    _leaves: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    _structure: TreeDef = eqx.field(static=True)

    def __init__(self, space: Space, parts: str | None, team: tuple[int, ...]):
        spaces, structure = flatten_space(space)
        self._structure = TreeDef(structure)
        self._leaves = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in spaces)
        shapes = [team + x.shape if _is_chosen(x, parts) else None for x in spaces]
        self._moments = tuple(None if shape is None else Moments(shape) for shape in shapes)

    def flatten(self, obs: Obs, leading: tuple[int, ...]) -> list[Array]:
        expected = self._structure.unflatten(self._leaves)
        return jax.tree.leaves(conform(obs, expected, "obs", leading))

    def normalize(self, obs: Obs, leading: tuple[int, ...], clip: Coefficient) -> Tree:
        def normalize(x: Array, moments: Moments | None) -> Array:
            if moments is None:
                return x
            return jnp.clip(moments.standardize_input(x), -clip, clip)

        return self._structure.unflatten(map(normalize, self.flatten(obs, leading), self._moments))

    @property
    def is_blank(self) -> Array:
        """Whether it has seen no step."""
        counts = [moments.count for moments in self._moments if moments is not None]
        return counts[0] == 0 if counts else jnp.array(False)

    def add(self, obs: Obs, leading: tuple[int, ...], active: Array | None) -> "_Statistics":
        pairs = zip(self.flatten(obs, leading), self._moments)
        return replace(self, _moments=tuple(m and m.add(x, active) for x, m in pairs))


@final
class _Normalizer(eqx.Module):
    """`Normalized.normalize` without the agent."""

    statistics: Tree
    clip: Leaf
    is_for_replay: bool = eqx.field(static=True)

    def __call__(self, obs: Obs, leading: tuple[int, ...] = ()) -> Tree:
        clip = self.clip
        if self.is_for_replay:  # A loop that never calls `observe` must not lose large values.
            clip = jnp.where(self.statistics.is_blank, jnp.inf, clip)
        return self.statistics.normalize(obs, leading, clip)


@final
class Normalized(AbstractAgentWrapper):
    """An agent, shown observations of mean 0 and variance 1.

    The statistics are those of all steps passed to `observe`, which a run calls with each step it
    collects; replay does not change them. The buffer keeps raw observations. An entry that has
    never varied is centred but not scaled. Each agent of a `Team` has statistics of its own.

    Args:
        agent: The agent inside, found as the attribute `agent`. Its coefficients, such as
            `gamma`, are attributes of this module too. So are its networks, `q_values` and
            `value`, which here take raw observations.
        observation_space: The space of its observations.
        obs_clip: Normalised values are kept within `[-obs_clip, obs_clip]`.
        parts: `"all"` normalises `Box`es of floats and of integers, and `"floats"` only the first.
            `Discrete` parts, bytes and booleans always pass through. By default it is `"all"`,
            except that a network without an `Encoder`, which may use them as indices, gets
            integers that stay within 255 as they are.
        critic_space: For an agent with a central critic, the space of that, `critic_space(env)`.

    Example:
        ```python
        q_network = rl.QNetwork(env.observation_space, env.action_space, key=key)
        agent = rl.Normalized(rl.DQN(q_network), env.observation_space)
        ```
    """

    obs_clip: Coefficient
    _obs: _Statistics
    _critic_obs: _Statistics | None

    def __init__(
        self,
        agent: AbstractAgent,
        observation_space: Space,
        *,
        obs_clip: Number = 10.0,
        parts: str | None = None,
        critic_space: Space | None = None,
    ):
        self.agent = copy(agent)
        self.__check_init__()
        check_single(agent, "Normalized")
        if agent.needs.position:
            raise TypeError("`Normalized` cannot reach into a search: scale with `rl.MapObs`.")
        self.obs_clip = as_coefficient(obs_clip, "obs_clip")
        if parts not in (None, "floats", "all"):
            raise ValueError(f'The parts to normalise must be "floats" or "all", got {parts!r}.')
        if agent.needs.central_critic != (critic_space is not None):
            raise TypeError(
                "Give `Normalized` `critic_space=rl.critic_space(env)` if its agent has a central "
                "critic, and only then."
            )
        if parts is None and holds(agent.unwrapped, Encoder):
            parts = "all"
        self._obs = _Statistics(observation_space, parts, agent.needs.agents)
        self._critic_obs = critic_space and _Statistics(critic_space, parts, agent.needs.agents)

    def __getattr__(self, name: str) -> Any:
        value = AbstractAgentWrapper.__getattr__(self, name)
        if not callable(value) or isinstance(value, LinearSchedule) or name in _FUNCTIONS:
            return value
        is_network = name not in _METHODS
        if name not in _ON_OBSERVATIONS or self.needs.agents or (is_network and has_memory(value)):
            raise AttributeError(
                f"`{name}` belongs to the agent inside, which expects normalised observations: use "
                f"`agent.agent.{name}` with `agent.normalize(obs)`."
            )
        is_central = self._critic_obs is not None and name in ("value", "critic")
        normalizer = self._normalizer(self._critic_obs if is_central else self._obs)
        return OnRawObservations(value, Frozen(normalizer))

    def _normalizer(self, statistics: Tree) -> _Normalizer:
        is_for_replay = isinstance(self.unwrapped, AbstractReplayAgent)
        return _Normalizer(statistics, self.obs_clip, is_for_replay)

    def normalize(self, obs: Obs) -> Tree:
        """One observation as the agent inside sees it."""
        check_single(self, "normalize")
        return self._normalizer(self._obs)(obs, self.needs.agents)

    def transform(self, transitions: Transition) -> Transition:
        names = dict.fromkeys(["obs", "next_obs"], self._obs)
        if self._critic_obs and transitions.critic_obs:
            names |= dict.fromkeys(["critic_obs", "next_critic_obs"], self._critic_obs)
        new = {
            name: self._normalizer(statistics)(getattr(transitions, name), transitions.reward.shape)
            for name, statistics in names.items()
        }
        return replace(transitions, **new)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        return self.agent.step(self.normalize(obs), memory, key=key, explore=explore)

    def observe(self, transitions: Transition) -> "Normalized":
        if self.needs.agents and transitions.active is not None:
            raise TypeError("Where agents can leave, put each in `Normalized`, not their `Team`.")
        how = transitions.reward.shape[:1] + self.needs.agents, transitions.active
        obs = self._obs.add(transitions.obs, *how)
        critic_obs = self._critic_obs and self._critic_obs.add(transitions.critic_obs, *how)
        agent = self.agent.observe(self.transform(transitions))
        return replace(self, agent=agent, _obs=obs, _critic_obs=critic_obs)

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self._obs.flatten(zeros(observation_space), ())
        self.agent.check_spaces(observation_space, action_space)


def _is_chosen(space: Box | Discrete, parts: str | None) -> bool:
    if isinstance(space, Discrete) or space.dtype in (np.uint8, bool):
        return False
    if parts == "all" or jnp.issubdtype(space.dtype, jnp.inexact):
        return True
    if parts == "floats":
        return False
    return is_traced(space) or bool(np.abs(np.array([space.low, space.high], float)).max() > 255)
