"""What every preset does with its environment, whichever agent it builds."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import equinox as eqx
import jax.random as jr
import numpy as np

from ..agents._base import AbstractAgent, AbstractReplayAgent
from ..agents._normalized import Normalized
from ..agents._scaled_rewards import ScaledRewards
from ..backend._random import split
from ..buffers._base import AbstractBuffer
from ..buffers._hindsight import HindsightBuffer, RewardOf
from ..buffers._prioritized import PrioritizedReplayBuffer
from ..buffers._uniform import ReplayBuffer
from ..core._calls import extra_key
from ..core._images import has_image
from ..core._rollout import example_transition
from ..core._spaces import (
    Discrete,
    Space,
    continuous_parts,
    flatten_space,
    is_continuous,
    refuse_composite,
)
from ..core._world import critic_space, world_axes
from ..curiosity._bonus import AbstractBonus
from ..curiosity._curiosity import Curiosity
from ..curiosity._e3b import E3B
from ..curiosity._rnd import RND
from ..networks._action_vectors import refuse_without_actions
from ..networks._actors import CategoricalActor, GaussianActor
from ..networks._composite_actor import CompositeActor
from ..networks._encoder import Encoder
from ..networks._recurrent import RecurrentEncoder
from ..networks._roles import Cell, EncoderFunction
from ..runs._environments import Env, as_env, as_env_of_data, check_num_envs
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count
from ..support._types import ComputeDtype, Count, Initializer, Key, Number, Tree
from ..teams._shared_team import SharedTeam
from ..teams._teams import Teams

Wrap: TypeAlias = Callable[[Any], AbstractAgent]
"""A function from an agent to that agent in a wrapper, such as a wrapper's class."""

Curious: TypeAlias = bool | AbstractBonus | type[AbstractBonus] | Sequence[Any]
"""A preset's `curiosity`: whether to have the usual bonus; or a bonus, its class, or several."""

_USUAL_BONUSES = RND, E3B
# Counters that no split of a key reaches. A checkpoint knows its experiment by the first weights,
# so these must stay as they are.
_MEMORY = np.uint32(2**32 - 1)
_SIDES = np.uint32(2**32 - 2)
_STD = 1.25
_STD_GAIN = 0.1
_SHORTEST_CUT = 32
_TEAM_MINIBATCH = 2_048  # Steps. Far more fall out of a CPU's cache, and teach little more.


@final
class Task:
    """An environment as a preset builds for it: JAX's or Gymnasium's, of one agent or of several.

    The presets are plain functions around it, and one of your own can be too.

    Args:
        env: Any environment that a run takes.
        num_envs: How many copies of it a run is to step, if the caller says.
        usual_num_envs: How many otherwise. A Gymnasium environment brings its own number.
        agent_index: In a shared world, whether the agent sees which one it acts for.
        data: For a run on recorded steps, their buffer. `env` then only has to give the spaces.

    Attributes:
        env: The environment, to give to the run.
        num_envs: How many copies the run steps.

    Example:
        ```python
        task = rl.Task(env, usual_num_envs=16)
        agent = task.wrap(rl.PQN(rl.QNetwork(*task.spaces, key=key)), normalize=True)
        run = rl.OnPolicyRun(agent, task.env, num_envs=task.num_envs, horizon=32, key=key)
        ```
    """

    def __init__(
        self,
        env: Env,
        *,
        num_envs: Count | None = None,
        usual_num_envs: Count = 1,
        agent_index: bool = False,
        data: AbstractBuffer | None = None,
    ):
        self.env: Any = as_env(env) if data is None else as_env_of_data(env, data)
        self._axes = world_axes(self.env)
        self._side: str | None = None
        self._agent_index = agent_index
        if agent_index and not self._axes:
            raise ValueError("`agent_index` is for a world of several agents: leave it out.")
        if num_envs is not None:
            self.num_envs = as_count(num_envs, "num_envs")
            check_num_envs(self.env, self.num_envs)
        elif isinstance(self.env, AbstractHostEnv):
            self.num_envs = self.env.num_envs
        else:
            self.num_envs = as_count(usual_num_envs, "usual_num_envs")

    def _own(self, value: Tree) -> Tree:
        """`value`, or in a world with sides this side's entry."""
        if self._side is not None:
            return value[self._side]
        if isinstance(self._axes, dict):
            raise TypeError(
                "This world has sides, which only `rl.presets.ppo` and `rl.presets.mappo` take. "
                "For other agents, build a team for each side, and put them in `rl.Teams`."
            )
        return value

    @property
    def is_shared(self) -> bool:
        """Whether several agents share each copy of the environment."""
        return bool(self._axes)

    @property
    def num_agents(self) -> int:
        """The agents in each copy, or on this side of it."""
        return math.prod(self._own(self._axes))

    @property
    def observation_space(self) -> Space:
        """What the agent sees."""
        space = self._own(self.env.observation_space)
        if self._agent_index:
            return SharedTeam.indexed_space(space, self.num_agents)
        return space

    @property
    def action_space(self) -> Space:
        """What it does."""
        return self._own(self.env.action_space)

    @property
    def spaces(self) -> tuple[Space, Space]:
        """Both."""
        return self.observation_space, self.action_space

    @property
    def critic_space(self) -> Space:
        """What a central critic sees."""
        return self._own(critic_space(self.env))

    @property
    def has_image(self) -> bool:
        """Whether an `Encoder` would convolve any part of an observation."""
        return has_image(self.env.observation_space)

    def check_single_action(self, user: str) -> None:
        """Raises, naming `user`, if an action has several parts."""
        refuse_composite(self.action_space, user)

    def check_continuous(self, user: str) -> None:
        """Raises, naming `user`, unless all parts of an action are bounded floats."""
        continuous_parts(self.action_space, user)

    def actor_class(self, if_continuous: Callable[..., Any]) -> Callable[..., Any]:
        """The kind of actor that the actions need: `if_continuous` if all their parts are."""
        parts, _ = flatten_space(self.action_space)
        if all(map(is_continuous, parts)):
            return if_continuous
        if isinstance(self.action_space, Discrete):
            return CategoricalActor
        return CompositeActor

    def actor(
        self,
        *,
        std: Number | None = None,
        min_std: Number = 0.05,
        std_gain: Number | None = None,
        key: Key,
        **options: Any,
    ) -> Any:
        """The actor of `presets.ppo`, for any actions. The `options` go to its constructor."""
        if not _has_continuous_part(self.env.action_space):  # On any side.
            refuse_without_actions("continuous", std_gain=std_gain)
        kind = self.actor_class(GaussianActor)
        if _has_continuous_part(self.action_space):
            if std is None:
                std = _STD
            if std_gain is None:
                std_gain = _STD_GAIN
        if kind is not CategoricalActor:
            options |= {"std": std, "min_std": min_std, "std_gain": std_gain}
        return kind(*self.spaces, **options, key=key)

    def for_each_side(self, make: Callable[["Task", Key], AbstractAgent], *, key: Key) -> Any:
        """`make(task, key)`; in a world with sides, `Teams` of that for the task of each side."""
        if not isinstance(self._axes, dict):
            return make(self, key)
        teams = {}
        for name, side_key in zip(self._axes, split(jr.fold_in(key, _SIDES), len(self._axes))):
            side = copy.copy(self)
            side._side = name
            teams[name] = make(side, side_key)
        return Teams(teams)

    def network_options(
        self,
        *,
        encoder: EncoderFunction | None = None,
        recurrent: bool | Cell = False,
        conv_norm: bool = False,
        weight_init: Initializer | None = None,
        compute_dtype: ComputeDtype = None,
        key: Key,
    ) -> dict[str, Any]:
        """These keywords as a network takes them, with a `RecurrentEncoder` if it is `recurrent`.

        That is a GRU for `True`, or has the cell or the class that is given. Its weights come from
        a key of its own, so `key` may be used again.
        """
        layers = {"weight_init": weight_init, "compute_dtype": compute_dtype}
        if not recurrent:
            return layers | {"encoder": encoder, "conv_norm": conv_norm}
        if isinstance(recurrent, bool | np.bool_):
            cell = eqx.nn.GRUCell
        else:
            cell = recurrent
        encoder_key, cell_key = split(jr.fold_in(key, _MEMORY))
        if encoder is None:
            encoder = Encoder(
                self.observation_space, conv_norm=conv_norm, **layers, key=encoder_key
            )
            conv_norm = False  # With an encoder of the user's, the network refuses it.
        memory = RecurrentEncoder(
            self.observation_space, cell, encoder=encoder, weight_init=weight_init, key=cell_key
        )
        return layers | {"encoder": memory, "conv_norm": conv_norm}

    @staticmethod
    def scales_to_fit(scale_rewards: bool | None, **limits: Number | None) -> bool:
        """Whether a preset with a range of values scales the rewards: if no limit was given."""
        given = [name for name, limit in limits.items() if limit is not None]
        if scale_rewards and given:
            raise ValueError(
                f"`{given[0]}` is in the task's units, which scaling would change: give only one "
                "of it and `scale_rewards`."
            )
        return not given if scale_rewards is None else scale_rewards

    def wrap(
        self,
        agent: AbstractAgent,
        *,
        normalize: bool | str = False,
        scale_rewards: bool | str | None = None,
        max_return: Number = 10.0,
        by: str = "largest",
        curiosity: Curious = False,
        wrap: Wrap | None = None,
        key: Key | None = None,
    ) -> Any:
        """`agent` in its wrappers and, in a shared world, in a `SharedTeam`.

        Args:
            agent: The agent that learns.
            normalize: Whether it is in `Normalized`, or the `parts` for that.
            scale_rewards: Whether it is in `ScaledRewards`, or the `by` for that. By default it is
                only with `curiosity`, and then by the largest return.
            max_return: As for `ScaledRewards`.
            by: Likewise, where `scale_rewards` is `True`.
            curiosity: Whether it is in `Curiosity`, inside those two. Or give that a bonus, the
                class of one, or a list of those.
            wrap: A further wrapper, which goes around all and so sees the task's own units.
            key: For the networks of a bonus. They get a key of their own, so it may be used again.
        """
        if curiosity is not False and curiosity is not None:
            if scale_rewards is None:
                scale_rewards = "largest"
            if not scale_rewards:
                raise ValueError(
                    "`curiosity` weighs its bonus against scaled rewards, and these settings leave "
                    "them in the task's units. Leave out `scale_rewards` and any range of values. "
                    "Or pass `wrap=lambda agent: rl.Curiosity(agent, bonus, max_return=...)`."
                )
            num_actions = None
            if isinstance(agent, AbstractReplayAgent) and isinstance(self.action_space, Discrete):
                num_actions = self.action_space.n
            bonuses = self._bonuses(curiosity, key)
            agent = Curiosity(agent, bonuses, max_return=max_return, num_actions=num_actions)
        if scale_rewards:
            if isinstance(scale_rewards, str):
                by = scale_rewards
            agent = ScaledRewards(agent, max_return=max_return, by=by)
        if normalize:
            parts = normalize if isinstance(normalize, str) else None
            if agent.needs.central_critic:
                central = self.critic_space
            else:
                central = None
            agent = Normalized(agent, self.observation_space, parts=parts, critic_space=central)
        if wrap is not None:
            agent = wrap(agent)
        if self.is_shared:
            agent = SharedTeam(agent, self.num_agents, agent_index=self._agent_index)
        return agent

    def _bonuses(self, curiosity: Tree, key: Key | None) -> list[Any]:
        if curiosity is True:
            curiosity = _USUAL_BONUSES
        if not isinstance(curiosity, list | tuple):
            curiosity = [curiosity]
        bonuses = []
        for i, bonus in enumerate(curiosity):
            if isinstance(bonus, type) and issubclass(bonus, AbstractBonus):
                if key is None:
                    raise TypeError("`wrap` needs a `key` to build the bonus of `curiosity`.")
                bonus = bonus.for_spaces(*self.spaces, key=extra_key(key, f"bonus {i}"))
            bonuses.append(bonus)
        return bonuses

    def buffer(
        self,
        agent: AbstractAgent,
        capacity: Count,
        *,
        prioritized: bool = False,
        hindsight: RewardOf | None = None,
        frame_axis: Count | None = None,
        spare_frames: Number | None = None,
        **priorities: Any,
    ) -> AbstractBuffer:
        """A buffer for the steps of `agent`. With `hindsight`, it is a `HindsightBuffer`.

        Further keywords, such as `alpha`, go to a `PrioritizedReplayBuffer`.
        """
        if priorities and not prioritized:
            raise ValueError(f"`{min(priorities)}` is for `prioritized=True`: leave it out.")
        width = self.num_envs
        if not agent.unwrapped.needs.whole_team:
            width *= self.num_agents
        kind = PrioritizedReplayBuffer if prioritized else ReplayBuffer
        buffer = kind(
            example_transition(self.env, agent),
            capacity,
            num_envs=width,
            frame_axis=frame_axis,
            spare_frames=spare_frames,
            **priorities,
        )
        if hindsight is None:
            return buffer
        return HindsightBuffer(buffer, hindsight)

    def horizon(self, horizon: Count | None, *, usual: int, usual_num_envs: int) -> int:
        """`horizon`, or else the `usual` one, which grows if Gymnasium brings fewer copies."""
        if horizon is not None:
            return as_count(horizon, "horizon")
        if isinstance(self.env, AbstractHostEnv):
            return usual * math.ceil(usual_num_envs / self.num_envs)
        return usual

    def minibatches(
        self,
        horizon: int,
        *,
        num_minibatches: Count | None,
        usual: int,
        recurrent: bool | Cell = False,
        sequence_length: Count | None = None,
        usual_length: Count,
    ) -> dict[str, Any]:
        """An agent's `num_minibatches` and `sequence_length`, where the caller has not chosen them.

        A large team gets more minibatches than the `usual` number, in place of larger ones.
        Sequences have their `usual_length` if they then fill the minibatches. If not, long ones are
        cut, and then the number of minibatches gives way.
        """
        steps = self.num_envs * self.num_agents * horizon
        if num_minibatches is not None:
            count = as_count(num_minibatches, "num_minibatches")
        elif self.is_shared:
            count = max(usual, steps // _largest_divisor(steps, _TEAM_MINIBATCH))
        else:
            count = usual
        rows = steps
        if recurrent:
            if sequence_length is None:
                sequence_length = as_count(usual_length, "horizon")
                pieces = count // math.gcd(count, steps // sequence_length)
                if sequence_length % pieces == 0 and sequence_length >= pieces * _SHORTEST_CUT:
                    sequence_length //= pieces
            rows = steps // as_count(sequence_length, "sequence_length")
        if num_minibatches is None:
            count = _largest_divisor(rows, count)
        return {"num_minibatches": count, "sequence_length": sequence_length}


def _largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, limit + 1) if number % n == 0)


def _has_continuous_part(space: Space) -> bool:
    parts, _ = flatten_space(space)
    return any(map(is_continuous, parts))
