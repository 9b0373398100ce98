"""A team for each side of a world."""

from collections.abc import Callable, Mapping
from typing import final

import jax

from ..agents._base import (
    AbstractAgent,
    AbstractReplayAgent,
    check_players,
    explaining_critic_space,
)
from ..backend._random import split
from ..core._data import Transition
from ..core._env import HasSpaces
from ..core._policy import Decision, Memory, Needs
from ..core._spaces import Space
from ..core._world import critic_space
from ..support._tree import copy, describe, replace
from ..support._types import Experience, Key, Obs, Tree, UpdateReport


@final
class Teams(AbstractAgent):
    """Unlike agents, in a world whose `has_sides` is true: a team for each side, by its name.

    Observations and actions are dicts by side. So are the buffers of an `OffPolicyRun`, and the
    arguments and reports of `update`. The teams may be of different agents, but all learn from
    replay or all from rollouts.

    Args:
        teams: For each side, a `SharedTeam` or a `Team`. They are found as the attribute `teams`.

    Example:
        ```python
        agent = rl.PQN(rl.QNetwork(env.observation_space, env.action_space, key=key))
        teams = rl.Teams({"cats": rl.SharedTeam(agent, 1), "mice": rl.SharedTeam(agent, 5)})
        actions = teams.act({"cats": jnp.zeros((1, 4)), "mice": jnp.zeros((5, 4))}, key=key)
        ```
    """

    teams: dict[str, AbstractAgent]
    can_be_wrapped = False

    def __init__(self, teams: Mapping[str, AbstractAgent]):
        if not isinstance(teams, Mapping) or not teams:
            raise TypeError(f"`teams` must be a dict of teams by side, got {describe(teams)}.")
        for name, team in teams.items():
            if (
                not isinstance(team, AbstractAgent)
                or not team.needs.agents
                or isinstance(team, Teams)
            ):
                raise TypeError(
                    f"`teams[{name!r}]` must be an `rl.SharedTeam` or an `rl.Team`, got "
                    f"{describe(team)}. A side of one agent is `rl.SharedTeam(agent, 1)`."
                )
            if team.population_shape:
                raise ValueError("For a population, map `rl.Teams` with `eqx.filter_vmap` too.")
        if len({isinstance(team.unwrapped, AbstractReplayAgent) for team in teams.values()}) > 1:
            raise TypeError(
                "One run trains all sides. So each must be an on-policy agent such as `rl.PPO`, or "
                "each must be a replay agent such as `rl.DQN`."
            )
        self.teams = copy(dict(sorted(teams.items())))

    @property
    def _first(self) -> AbstractAgent:
        return self.teams[min(self.teams)]

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self._first.population_shape

    @property
    def needs(self) -> Needs:
        each = [team.needs for team in self.teams.values()]
        return Needs(
            agents=(sum(needs.agents[0] for needs in each),),
            central_critic=any(needs.central_critic for needs in each),
            whole_team=any(needs.whole_team for needs in each),
        )

    @property
    def inner_agents(self) -> list[AbstractAgent]:
        return list(self.teams.values())

    @property
    def unwrapped(self) -> AbstractAgent:
        """That of the first side. The others learn in the same kind of run."""
        return self._first.unwrapped

    @property
    def window(self) -> dict[str, int]:
        """That of each side, if they learn from replay."""
        return self._by_team(lambda team: team.window)

    def check_sides(self, value: object) -> None:
        """Raises unless `value` is a dict with an entry for each side."""
        if not isinstance(value, Mapping) or value.keys() != self.teams.keys():
            raise ValueError(
                f"These `Teams` take a dict with an entry for each of {sorted(self.teams)}, got "
                f"{describe(value)}."
            )

    def _by_team(self, f: Callable[..., Tree], *values: Tree) -> dict[str, Tree]:
        """For each side, `f(team, *values)` with its own entries of the `values`."""
        for value in values:
            self.check_sides(value)
        return {name: f(team, *(x[name] for x in values)) for name, team in self.teams.items()}

    def map_learners(self, f: Callable[..., Tree], *values: Tree, key: Key | None = None) -> Tree:
        def map_team(team: AbstractAgent, key: Key | None, *own: Tree) -> Tree:
            return team.map_learners(f, *own, key=key)

        if key is None:
            keys = dict.fromkeys(self.teams)
        else:
            keys = self._keys(key)
        return self._by_team(map_team, keys, *values)

    def num_envs_in(self, buffer: object) -> int:
        counts = self._by_team(lambda team, own: team.num_envs_in(own), buffer)
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"The sides' buffers are for different numbers of worlds, {counts}. Give that of a "
                "`SharedTeam` as `num_envs` the number of worlds times its `num_agents`."
            )
        return min(counts.values())

    def example_step(self, step: Tree) -> dict[str, Transition]:
        def example(team: AbstractAgent, step: Transition) -> Transition:
            if not team.needs.central_critic:
                step = replace(step, critic_obs=None, next_critic_obs=None)
            return team.example_step(step)

        return self._by_team(example, step)

    def _keys(self, key: Key) -> dict[str, Key]:
        return dict(zip(sorted(self.teams), split(key, len(self.teams))))

    def start(self, *, key: Key) -> Memory:
        memories = self._by_team(lambda team, key: team.start(key=key), self._keys(key))
        if all(x is None for x in memories.values()):
            return None
        return memories

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        def step(team: AbstractAgent, obs: Obs, memory: Memory, key: Key) -> Decision:
            return team.step(obs, memory, key=key, explore=explore)

        if memory is None:
            memories = dict.fromkeys(self.teams)
        else:
            memories = memory
        action, new, extras = _unzip(self._by_team(step, obs, memories, self._keys(key)))
        return action, None if memory is None else new, extras

    def _by_side(self, transitions: Transition) -> dict[str, Transition]:
        """Each side's part of a world's steps, as a world of that side alone would give it."""
        sides = {}
        start = 0
        for name, team in sorted(self.teams.items()):
            rows = slice(start, start + team.needs.agents[0])
            sides[name] = _steps_of_side(transitions, name, rows, team.needs.central_critic)
            start = rows.stop
        return sides

    def experience(self, steps: Transition) -> dict[str, Transition]:
        return self._by_team(lambda team, own: team.experience(own), self._by_side(steps))

    def observe(self, transitions: Transition) -> "Teams":
        teams = self._by_team(lambda team, own: team.observe(own), self._by_side(transitions))
        return replace(self, teams=teams)

    def update(
        self, experience: Mapping[str, Experience], *, key: Key
    ) -> tuple["Teams", UpdateReport]:
        """Updates each team on its own entry of `experience`."""

        def update(team: Tree, own: Tree, key: Key) -> UpdateReport:
            return team.update(own, key=key)

        teams, info = _unzip(self._by_team(update, experience, self._keys(key)))
        return replace(self, teams=teams), info

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self._by_team(lambda team, *own: team.check_spaces(*own), observation_space, action_space)

    def check_critic_space(self, critic_space: Space) -> None:
        self._by_team(lambda team, own: team.check_critic_space(own), critic_space)

    def check_env(self, env: HasSpaces) -> None:
        check_players(self, env, self._by_team(lambda team: team.needs.agents))
        self.check_spaces(env.observation_space, env.action_space)
        if self.needs.central_critic:
            with explaining_critic_space():
                self.check_critic_space(critic_space(env))


def _steps_of_side(steps: Transition, side: str, rows: slice, central_critic: bool) -> Transition:
    """Some fields are dicts by side. The others have a last axis with the agents of all sides."""

    def entry(by_side: Mapping[str, Tree] | None) -> Tree:
        return None if by_side is None else by_side[side]

    def own_rows(joined: Tree) -> Tree:
        return jax.tree.map(lambda x: x[..., rows], joined)

    return replace(
        steps,
        obs=entry(steps.obs),
        action=entry(steps.action),
        reward=own_rows(steps.reward),
        next_obs=entry(steps.next_obs),
        extras=entry(steps.extras),
        info=own_rows(steps.info),
        active=own_rows(steps.active),
        next_active=own_rows(steps.next_active),
        critic_obs=entry(steps.critic_obs) if central_critic else None,
        next_critic_obs=entry(steps.next_critic_obs) if central_critic else None,
    )


def _unzip(results: Mapping[str, tuple[Tree, ...]]) -> list[dict[str, Tree]]:
    return [dict(zip(results, column)) for column in zip(*results.values())]
