"""Building a run from a preset's keywords."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, final

import equinox as eqx
import numpy as np

from ..agents._base import AbstractAgent
from ..agents._epochs import MINIBATCHES
from ..agents._normalized import Normalized
from ..agents._scaled_rewards import ScaledRewards
from ..backend._random import split
from ..buffers._hindsight import HindsightBuffer
from ..buffers._prioritized import PrioritizedReplayBuffer
from ..buffers._uniform import ReplayBuffer
from ..core._calls import extra_key
from ..core._central import critic_space
from ..core._rollout import example_transition
from ..core._spaces import Discrete, Space, flatten_space, is_continuous
from ..host._gymnasium import GymnasiumEnv
from ..networks._actors import CategoricalActor
from ..networks._composite_actor import CompositeActor
from ..networks._encoder import Encoder
from ..networks._network import DefaultWidths
from ..networks._recurrent import RecurrentEncoder
from ..runs._off_policy import GymnasiumRun, OffPolicyRun
from ..runs._offline import OfflineRun
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import as_env, as_env_of_data, check_num_envs, world_axes
from ..support._arguments import as_count
from ..support._types import Count, Key, Number, T, Tree
from ..teams._shared_team import SharedTeam
from ..teams._teams import Teams

Run: TypeAlias = OffPolicyRun | GymnasiumRun
_USUAL_ENVS = 32  # What a default `horizon` goes with.
_SHORTEST_CUT = 32
_TEAM_MINIBATCH = 2_048  # Steps. Far more fall out of a CPU's cache, and teach little more.


def values_up_to(size: Number) -> dict[str, Tree]:
    """The arguments with which `ScaledRewards` brings the largest values near `size`."""
    return {"max_return": size, "by": "largest"}


def scales_to_fit(scale_rewards: bool | None, **limits: Number | None) -> bool:
    """Whether a preset with a range of values scales the rewards: if no limit was given."""
    given = [name for name, limit in limits.items() if limit is not None]
    if scale_rewards and given:
        raise ValueError(
            f"`{given[0]}` is in the task's units, which scaling would change: give only one of "
            "it and `scale_rewards`."
        )
    return not given if scale_rewards is None else scale_rewards


@final
class Default(int):
    """A number that the caller did not choose, and that Gymnasium or a memory may overrule."""


@final
class DefaultFloat(float):
    """Likewise."""


def _is_default(value: object) -> bool:
    return isinstance(value, Default | DefaultFloat | DefaultWidths)


@final
class Preset:
    """A preset's keywords. Each goes to every constructor that has a keyword of its name.

    If the keyword `recurrent` is set, `with_memory` replaces those that were left at their default.
    In a shared world the agent plays for all, in a `SharedTeam`, and `in_team` does likewise.
    """

    def __init__(
        self,
        arguments: Mapping[str, Tree],
        with_memory: Mapping[str, Tree] | None = None,
        *,
        in_team: Mapping[str, Tree] | None = None,
        takes_sides: bool = False,
    ):
        self._keywords = {name: x for name, x in arguments.items() if name != "key"}
        if arguments.get("num_minibatches", 0) is None:
            self._keywords["num_minibatches"] = Default(MINIBATCHES)
        self._cell: Tree = arguments.get("recurrent")
        if isinstance(self._cell, bool | np.bool_):
            self._cell = eqx.nn.GRUCell if self._cell else None
        if "buffer" in arguments:
            self._env = env = as_env_of_data(arguments["env"], arguments["buffer"])
        else:
            self._env = env = as_env(arguments["env"])
        self._agents, self._side = world_axes(env), None
        for defaults, apply in (with_memory, self._cell is not None), (in_team, self._agents):
            if defaults and apply:
                self._keywords |= {k: x for k, x in defaults.items() if _is_default(arguments[k])}
        if isinstance(self._agents, dict) and not takes_sides:
            raise TypeError(
                "This world has sides, which only `rl.presets.ppo` and `rl.presets.mappo` take. "
                "For other agents, build a team for each side, and put them in `rl.Teams`."
            )
        if arguments.get("agent_index") and not self._agents:
            raise ValueError("`agent_index` is for a world of several agents: leave it out.")
        if isinstance(env, GymnasiumEnv) and "num_envs" in arguments:
            if not isinstance(arguments["num_envs"], Default):
                check_num_envs(env, as_count(arguments["num_envs"], "num_envs"))
            self._keywords["num_envs"] = env.num_envs
            if isinstance(arguments.get("horizon"), Default):  # Keep the size of the batch.
                self._keywords["horizon"] *= -(-_USUAL_ENVS // env.num_envs)
        if not isinstance(self._agents, dict):
            self._fit_minibatches(arguments.get("horizon"))

    def _fit_minibatches(self, horizon: Count | None) -> None:
        if self._agents and _is_default(self._keywords.get("num_minibatches")):
            self._fit_team()
        if self._cell is not None and horizon is not None:
            self._fit_sequences(horizon)

    def _own(self, value: Tree) -> Tree:
        return value if self._side is None else value[self._side]

    @property
    def _streams(self) -> int:
        """The agents in each environment, or on its side."""
        return math.prod(self._own(self._agents))

    @property
    def spaces(self) -> tuple[Space, Space]:
        """What the agent sees and does."""
        seen = self._own(self._env.observation_space)
        if self._keywords.get("agent_index"):
            seen = SharedTeam.indexed_space(seen, self._streams)
        return seen, self._own(self._env.action_space)

    @property
    def actions_of_all_sides(self) -> Space:
        return self._env.action_space

    @property
    def is_continuous(self) -> bool:
        """Whether all parts of an action are."""
        return all(map(is_continuous, flatten_space(self.spaces[1])[0]))

    def keyword(self, name: str) -> Tree:
        return self._keywords[name]

    @property
    def critic_space(self) -> Space:
        """What a central critic sees."""
        env: Tree = self._env
        return self._own(critic_space(env))

    def _fit_team(self) -> None:
        """A large team gets more minibatches, in place of larger ones."""
        keywords = self._keywords
        steps = self._streams * math.prod(as_count(keywords[x], x) for x in ("num_envs", "horizon"))
        size = max(n for n in range(1, _TEAM_MINIBATCH + 1) if steps % n == 0)
        keywords["num_minibatches"] = Default(max(keywords["num_minibatches"], steps // size))

    def _fit_sequences(self, horizon: Count) -> None:
        """Sequences are as long as the `horizon` that was asked for, if they fill the minibatches.

        If not, long ones are cut, and then the default number of minibatches gives way.
        """
        keywords, names = self._keywords, ("num_envs", "horizon", "num_minibatches")
        num_envs, total, parts = (as_count(keywords[name], name) for name in names)
        num_envs *= self._streams
        if keywords["sequence_length"] is None:
            length = as_count(horizon, "horizon")
            pieces = parts // math.gcd(parts, num_envs * total // length)
            can_cut = length % pieces == 0 and length >= pieces * _SHORTEST_CUT
            keywords["sequence_length"] = length // pieces if can_cut else length
        if _is_default(keywords["num_minibatches"]):
            count = num_envs * total // as_count(keywords["sequence_length"], "sequence_length")
            keywords["num_minibatches"] = max(n for n in range(1, parts + 1) if count % n == 0)

    def build(self, kind: type[T], *args: Tree, **fixed: Tree) -> T:
        parameters = inspect.signature(kind.__init__).parameters.values()
        names = {x.name for x in parameters if x.kind is x.KEYWORD_ONLY} & self._keywords.keys()
        if isinstance(fixed.get("encoder"), RecurrentEncoder):
            names -= {"conv_norm"}  # The memory's own encoder has it.
        return kind(*args, **{name: self._keywords[name] for name in names} | fixed)

    def actor(self, if_continuous: type, **fixed: Tree) -> Tree:
        """An actor of the kind that the actions need."""
        kind = CategoricalActor if isinstance(self.spaces[1], Discrete) else CompositeActor
        return self.build(if_continuous if self.is_continuous else kind, *self.spaces, **fixed)

    def memory(self, key: Key) -> RecurrentEncoder | None:
        """The encoder that `recurrent` asks for."""
        if self._cell is None:
            return None
        encoder_key, key = split(extra_key(key))
        encoder = self.build(Encoder, self.spaces[0], key=encoder_key)
        return self.build(RecurrentEncoder, self.spaces[0], self._cell, encoder=encoder, key=key)

    def replay_run(self, agent: AbstractAgent, key: Key, **scaling: Tree) -> Run:
        agent, env = self._wrapped(agent, **scaling), self._env
        kind = PrioritizedReplayBuffer if self._keywords["prioritized"] else ReplayBuffer
        example, capacity = example_transition(env, agent), self._keywords["capacity"]
        buffer = self.build(kind, example, capacity, **self._all_streams())
        if (reward_of := self._keywords.get("hindsight")) is not None:
            buffer = HindsightBuffer(buffer, reward_of)
        run = GymnasiumRun if isinstance(env, GymnasiumEnv) else OffPolicyRun
        return self.build(run, agent, env, buffer, key=key)

    def offline_run(self, agent: AbstractAgent, key: Key, **scaling: Tree) -> OfflineRun:
        agent = self._wrapped(agent, **scaling)
        return self.build(OfflineRun, agent, self._keywords["buffer"], key=key)

    def on_policy_run(self, agent: AbstractAgent, key: Key, **scaling: Tree) -> OnPolicyRun:
        return self.build(OnPolicyRun, self._wrapped(agent, **scaling), self._env, key=key)

    def on_policy_sides(
        self, make: Callable[..., AbstractAgent], key: Key, run_key: Key
    ) -> OnPolicyRun:
        """A run of the agent `make(preset, key)`, or in a world with sides of one for each."""
        if not isinstance(self._agents, dict):
            return self.on_policy_run(make(self, key), run_key)
        teams = {}
        for name, own_key in zip(self._agents, split(extra_key(key, 1), len(self._agents))):
            side = copy.copy(self)
            side._side, side._keywords = name, dict(self._keywords)
            side._fit_minibatches(self._keywords["horizon"])
            teams[name] = side._wrapped(make(side, own_key))
        return self.build(OnPolicyRun, Teams(teams), self._env, key=run_key)

    def _all_streams(self) -> dict[str, int]:
        if not self._agents:
            return {}
        return {"num_envs": as_count(self._keywords["num_envs"], "num_envs") * self._streams}

    def _wrapped(self, agent: AbstractAgent, **scaling: Tree) -> AbstractAgent:
        """`scaling` has the preset's own arguments for `ScaledRewards`."""
        if by := self._keywords.get("scale_rewards"):
            if isinstance(by, str):
                scaling["by"] = by
            agent = ScaledRewards(agent, **scaling)
        normalize = self._keywords.get("normalize")
        parts = normalize if isinstance(normalize, str) else None
        if normalize:
            central = self.critic_space if agent._has_central_critic else None
            agent = Normalized(agent, self.spaces[0], parts=parts, critic_space=central)
        return self.build(SharedTeam, agent, self._streams) if self._agents else agent
