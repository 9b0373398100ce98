"""The agents of a PettingZoo world, and its dicts by agent as arrays with an agent axis."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import numpy as np

from ..core._data import Masked, unmask
from ..core._spaces import Box, Discrete, Space, flatten_space, starts_of
from ..core._world import side_of
from ..support._types import Action, Obs, Tree
from ._masks import KEY, Masks, can_be_masked, is_in_observation
from ._spaces import NativeValue, convert, decode, encode_each, unbatch

ByAgent: TypeAlias = Mapping[Hashable, Any]


@final
class Player:
    """One agent's spaces, and the translation of its values.

    Args:
        env: A parallel environment.
        name: One of its `possible_agents`.
        has_mask_in_info: Whether its infos have an `action_mask`.
    """

    def __init__(self, env: Any, name: Hashable, has_mask_in_info: bool):
        self.name = name
        self._native_observations = env.observation_space(name)
        self._native_actions = env.action_space(name)
        plain = convert(self._native_observations, f"The observation space of {name}")
        self.action_space = convert(self._native_actions, f"The action space of {name}")
        if any(starts_of((plain, self.action_space))):
            raise ValueError(
                f"A `Discrete` space of {name} has a `start`, but in a shared world they begin at "
                "0: leave it out, and add it in the environment's `step`."
            )
        self._masks = None
        self.observation_space = plain
        if can_be_masked(self.action_space) and (is_in_observation(plain) or has_mask_in_info):
            self._masks = Masks(plain, self.action_space, by_method=False)
            self.observation_space = self._masks.space
        parts, structure = flatten_space(plain)
        blank = structure.unflatten(np.zeros(x.shape, x.dtype) for x in parts)
        self._blank = decode(self._native_observations, blank)

    def encode(self, obs: Sequence[ByAgent], infos: Sequence[ByAgent], active: np.ndarray) -> Obs:
        """Its observations in several environments. Where it has none, they are zeros."""
        name = self.name
        encoded = encode_each(self._native_observations, [x.get(name, self._blank) for x in obs])
        masks = [x.get(name, {}).get(KEY) for x in infos]
        has_mask = [mask is not None for mask in masks]
        if self._masks is None:
            if any(has_mask) and can_be_masked(self.action_space):
                raise ValueError(
                    f"{name} has an `{KEY}` in the info of a step, but not of the first `reset`. "
                    "Give one at every `reset` too, so that it takes only legal actions."
                )
            return encoded
        if not self._masks.in_observation and (active & ~np.array(has_mask)).any():
            raise ValueError(
                f"The environment gave {name} no `{KEY}` in its info. Give one at every `reset` "
                "and `step`, or at none."
            )
        masked = self._masks.apply(encoded, {KEY: masks, f"_{KEY}": has_mask}, active)
        # An absent agent is still acted for, and so needs a choice.
        legal = jax.tree.map(lambda x: x | ~x.any(-1, keepdims=True), masked.legal)
        return Masked(masked.obs, legal)

    def decode(self, actions: Action) -> Iterable[NativeValue]:
        """Its action in each environment. Any entries that only padding gave it are dropped."""
        space = self.action_space
        if isinstance(space, Box) and len(space.shape) == 1:
            actions = actions[:, : space.shape[0]]
        return unbatch(decode(self._native_actions, actions))


@final
class Side:
    """Agents whose values are stacked. With `pad`, their spaces may differ in size."""

    def __init__(self, players: Sequence[Player], *, pad: bool):
        self.players = players
        observations = [x.observation_space for x in players]
        actions = [x.action_space for x in players]
        self._is_padded = not (_have_equal_shapes(observations) and eqx.tree_equal(*actions))
        if self._is_padded and not pad:
            each = ", ".join(map(_sizes, players))
            raise ValueError(
                f"The agents of a team need equal spaces, but these differ: {each}. Pass "
                "`sides=True` for a team of each kind, or `pad=True` to give them all the largest."
            )
        self.action_space = _largest_action_space(actions)
        self.observation_space = _hull([unmask(x)[0] for x in observations])
        masks = [legal for _, legal in map(unmask, observations) if legal is not None]
        if isinstance(self.action_space, Discrete) and (masks or not eqx.tree_equal(*actions)):
            legal = Box(False, True, (self.action_space.n,), bool)
            self.observation_space = Masked(self.observation_space, legal)
        elif len(masks) == len(players):
            self.observation_space = Masked(self.observation_space, masks[0])
        elif masks:
            raise ValueError(f"Give all of {[x.name for x in players]} an `{KEY}`, or none.")

    def encode(self, obs: Sequence[ByAgent], infos: Sequence[ByAgent], active: ByAgent) -> Obs:
        """Arrays `[envs, agents]`."""
        each = [x.encode(obs, infos, active[x.name]) for x in self.players]
        if self._is_padded:
            each = [self._padded(player, x, len(obs)) for player, x in zip(self.players, each)]
        return jax.tree.map(lambda *xs: np.array(xs).swapaxes(0, 1), *each)

    def _padded(self, player: Player, obs: Obs, count: int) -> Obs:
        space = self.observation_space
        obs, legal = unmask(obs)
        if isinstance(space, Masked):
            if legal is None:
                legal = np.ones((count, player.action_space.n), bool)
            obs = Masked(obs, legal)

        def pad(x: np.ndarray, part: Box | Discrete) -> np.ndarray:
            padded = np.zeros((count, *part.shape), x.dtype)
            padded[tuple(map(slice, x.shape))] = x
            return padded

        parts, structure = flatten_space(space)
        return structure.unflatten(map(pad, jax.tree.leaves(obs), parts))

    def decode(self, actions: Action) -> list[Iterable[NativeValue]]:
        """From arrays `[envs, agents]`, each agent's actions."""
        leaves, structure = jax.tree.flatten(actions)
        return [
            player.decode(structure.unflatten([x[:, i] for x in leaves]))
            for i, player in enumerate(self.players)
        ]


@final
class Roster:
    """All agents, on one side or on several.

    Attributes:
        names: In the order of the agent axis. Sides follow each other in the order of their names.
    """

    def __init__(self, env: Any, infos: ByAgent, *, pad: bool, has_sides: bool):
        by_side: dict[str, list[Hashable]] = {}
        for name in env.possible_agents:
            by_side.setdefault(side_of(name) if has_sides else "", []).append(name)
        self._has_sides = has_sides
        self._sides = {
            side: Side(_players(env, by_side[side], infos), pad=pad) for side in sorted(by_side)
        }
        self.names = tuple(x.name for side in self._sides.values() for x in side.players)

    def for_sides(self, f: Callable[[Side], Tree]) -> Tree:
        """`f(side)`, or in a world with sides a dict of those."""
        if self._has_sides:
            return {name: f(side) for name, side in self._sides.items()}
        return f(self._sides[""])

    def encode(self, obs: Sequence[ByAgent], infos: Sequence[ByAgent], active: np.ndarray) -> Obs:
        """The observations of several environments, in which `active` is `[envs, agents]`."""
        by_name = dict(zip(self.names, active.T))
        return self.for_sides(lambda side: side.encode(obs, infos, by_name))

    def decode(self, actions: Action, present: Sequence[Sequence[Hashable]]) -> list[ByAgent]:
        """The argument of each environment's `step`: the actions of those `present` in it."""
        if not self._has_sides:
            actions = {"": actions}
        by_agent = [x for name, side in self._sides.items() for x in side.decode(actions[name])]
        return [
            {name: action for name, action in zip(self.names, row) if name in agents}
            for row, agents in zip(zip(*by_agent), present)
        ]


def _players(env: Any, names: Sequence[Hashable], infos: ByAgent) -> list[Player]:
    """An agent that is yet to join has no info, and is taken to be masked if its teammates are."""
    has_masks = {name: KEY in infos.get(name, {}) for name in names if name in env.agents}
    return [Player(env, name, has_masks.get(name, any(has_masks.values()))) for name in names]


def _sizes(player: Player) -> str:
    def sizes(space: Space) -> list[Tree]:
        return [x.n if isinstance(x, Discrete) else x.shape for x in flatten_space(space)[0]]

    seen = sizes(player.observation_space)
    return f"{player.name} sees {seen} and acts in {sizes(player.action_space)}"


def _have_equal_shapes(spaces: Sequence[Space]) -> bool:
    return len({jax.tree.structure(space) for space in spaces}) == 1


def _cannot_pad(what: str, spaces: Sequence[Space]) -> ValueError:
    return ValueError(
        f"The agents of a team need equal spaces, and these {what}, which padding cannot mend: "
        f"{spaces}. Pass `sides=True`, which groups agents by their names without the number."
    )


def _hull(spaces: Sequence[Space]) -> Space:
    """The least observation space that holds all of these, once they are filled up with zeros."""
    if eqx.tree_equal(*spaces):
        return spaces[0]
    parts, structures = zip(*map(flatten_space, spaces))
    if len(set(structures)) > 1:
        raise _cannot_pad("observations differ in their parts", spaces)

    def hull(*same: Tree) -> Box | Discrete:
        if len({(type(x), len(x.shape), x.dtype) for x in same}) > 1:
            raise _cannot_pad("observations differ in kind", spaces)
        if isinstance(same[0], Discrete):
            return Discrete(max(x.n for x in same))
        shape = tuple(map(max, zip(*(x.shape for x in same))))
        low = min(0, *(np.min(x.low) for x in same))
        high = max(0, *(np.max(x.high) for x in same))
        return Box(low, high, shape, same[0].dtype)

    return structures[0].unflatten(map(hull, *parts))


def _largest_action_space(spaces: Sequence[Space]) -> Space:
    if eqx.tree_equal(*spaces):
        return spaces[0]
    if all(isinstance(x, Discrete) for x in spaces):
        return max(spaces, key=lambda x: x.n)
    if all(isinstance(x, Box) and len(x.shape) == 1 for x in spaces):
        largest = max(spaces, key=lambda x: x.shape)
        if all(_begins_with(largest, x) for x in spaces):
            return largest
    raise _cannot_pad("actions differ in kind or in their bounds", spaces)


def _begins_with(box: Box, start: Box) -> bool:
    (size,) = start.shape
    return np.array_equal(
        np.array([box.low, box.high])[:, :size], np.array([start.low, start.high])
    )
