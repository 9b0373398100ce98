"""A team for each side of a world."""

from collections.abc import Callable, Mapping
from typing import final

import jax

from ..agents._base import AbstractAgent
from ..backend._random import split
from ..core._data import Transition
from ..core._policy import Decision, Memory
from ..core._spaces import Space
from ..support._structure import describe
from ..support._tree import copy, replace
from ..support._types import Key, Obs, Tree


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

    def __init__(self, teams: Mapping[str, AbstractAgent]):
        if not isinstance(teams, Mapping) or not teams:
            raise TypeError(f"`teams` must be a dict of teams by side, got {describe(teams)}.")
        for name, team in teams.items():
            if (
                not isinstance(team, AbstractAgent)
                or not team._team_shape
                or isinstance(team, Teams)
            ):
                raise TypeError(
                    f"`teams[{name!r}]` must be an `rl.SharedTeam` or an `rl.Team`, got "
                    f"{describe(team)}. A side of one agent is `rl.SharedTeam(agent, 1)`."
                )
            if team.population_shape:
                raise ValueError("For a population, map `rl.Teams` with `eqx.filter_vmap` too.")
        self.teams = copy(dict(sorted(teams.items())))

    @property
    def _first(self) -> AbstractAgent:
        return self.teams[min(self.teams)]

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self._first.population_shape

    @property
    def _team_shape(self) -> tuple[int, ...]:
        return (sum(team._team_shape[0] for team in self.teams.values()),)

    @property
    def _innermost(self) -> AbstractAgent:
        return self._first._innermost

    @property
    def _has_central_critic(self) -> bool:
        return any(team._has_central_critic for team in self.teams.values())

    def _side(self, name: str) -> AbstractAgent | None:
        return self.teams.get(name)

    def _keys(self, key: Key) -> dict[str, Key]:
        return dict(zip(sorted(self.teams), split(key, len(self.teams))))

    def start(self, *, key: Key) -> Memory:
        memories = by_team(lambda team, key: team.start(key=key), self, self._keys(key))
        return None if all(x is None for x in memories.values()) else memories

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        def step(team: AbstractAgent, obs: Obs, memory: Memory, key: Key) -> Decision:
            return team.step(obs, memory, key=key, explore=explore)

        memories = dict.fromkeys(self.teams) if memory is None else memory
        action, new, extras = unzip(by_team(step, self, obs, memories, self._keys(key)))
        return action, None if memory is None else new, extras

    def _by_side(self, transitions: Transition) -> dict[str, Transition]:
        """Each side's part of a world's steps, as a world of that side alone would give it."""
        sides, start = {}, 0
        for name, team in sorted(self.teams.items()):
            rows = slice(start, start := start + team._team_shape[0])
            fields = ["obs", "action", "next_obs", "extras"]
            central = ["critic_obs", "next_critic_obs"]
            fields += central * team._has_central_critic
            own = {x: (getattr(transitions, x) or {}).get(name) for x in fields}
            joined = {
                x: getattr(transitions, x) for x in ("reward", "info", "active", "next_active")
            }
            own |= jax.tree.map(lambda x, rows=rows: x[..., rows], joined)
            sides[name] = replace(transitions, **dict.fromkeys(central) | own)
        return sides

    def _experience(self, steps: Transition) -> dict[str, Transition]:
        return by_team(lambda team, own: team._experience(own), self, self._by_side(steps))

    def observe(self, transitions: Transition) -> "Teams":
        teams = by_team(lambda team, own: team.observe(own), self, self._by_side(transitions))
        return replace(self, teams=teams)

    def update(self, experience: Mapping[str, Tree], *, key: Key) -> tuple["Teams", Tree]:
        """Updates each team on its own entry of `experience`."""
        results = by_team(
            lambda x, own, key: x.update(own, key=key), self, experience, self._keys(key)
        )
        teams, info = unzip(results)
        return replace(self, teams=teams), info

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        by_team(lambda team, *own: team.check_spaces(*own), self, observation_space, action_space)


def teams_of(agent: AbstractAgent) -> list[AbstractAgent]:
    return list(agent.teams.values()) if isinstance(agent, Teams) else [agent]


def by_team(f: Callable[..., Tree], agent: AbstractAgent, *values: Tree) -> Tree:
    """`f(agent, *values)`; for `Teams`, a dict of that for each team and its own entries."""
    if not isinstance(agent, Teams):
        return f(agent, *values)
    for value in values:
        if not isinstance(value, Mapping) or value.keys() != agent.teams.keys():
            raise ValueError(
                f"These `Teams` take a dict with an entry for each of {sorted(agent.teams)}, got "
                f"{describe(value)}."
            )
    return {name: f(team, *(x[name] for x in values)) for name, team in agent.teams.items()}


def unzip(results: Mapping[str, tuple[Tree, ...]]) -> list[dict[str, Tree]]:
    return [dict(zip(results, column)) for column in zip(*results.values())]
