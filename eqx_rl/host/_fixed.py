"""A host environment as compiled code sees it. Equal ones share their programs."""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from ..core._data import Step, Transition
from ..core._env import AbstractEnv, AbstractHostWorld, HasSpaces, State
from ..core._spaces import Space, zeros
from ..core._world import by_side, critic_obs
from ..support._tree import replace
from ..support._types import Action, Key, Leaf, Obs, Tree


class AbstractFixedEnv:
    """The spaces, and the form of a view: what the host sends of one environment at each step.

    Attributes:
        agents: The axes of a reward.
        reads_state: Whether a view has the state of a shared world.
    """

    observation_space: Space
    action_space: Space
    agents: tuple[int, ...] = ()
    reads_state: bool = False

    def _key(self) -> object:
        # A program holds the bounds of the actions as constants.
        bounds = tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(self.action_space))
        return jax.tree.structure((self.observation_space, self.action_space)), bounds

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def blank_view(self) -> Tree:
        return zeros(self.observation_space)

    def obs_in(self, view: Tree) -> Obs:
        return view

    def completed(self, steps: Transition) -> Transition:
        """Transitions `[steps, envs]`, from those with views in the place of observations."""
        return steps


@final
class FixedSpaces(AbstractFixedEnv):
    """An environment of one agent, whose view is its observation."""

    def __init__(self, env: HasSpaces):
        self.observation_space = env.observation_space
        self.action_space = env.action_space


class WorldView(NamedTuple):
    """The agents' observations, which of them are `active`, and the world's `state` or `None`."""

    obs: Obs
    active: Leaf
    state: Tree


@final
class Outline(AbstractEnv):
    """A host's shared world as a JAX environment that gives zeros, for finding shapes by tracing.

    Its state is a `WorldView`. `sizes` is the number of agents, or a dict of those by side.
    """

    observation_space: Space
    action_space: Space
    sizes: int | dict[str, int]
    state_shapes: Tree

    @property
    def has_sides(self) -> bool:
        return isinstance(self.sizes, dict)

    @property
    def _agents_can_leave(self) -> bool:
        return True

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        view = self.blank_view()
        return view, view.obs

    def blank_view(self) -> WorldView:
        def blank(side: HasSpaces, size: int) -> Obs:
            one = zeros(side.observation_space)
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), one)

        active = jnp.ones(sum(jax.tree.leaves(self.sizes)), bool)
        state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.state_shapes)
        return WorldView(by_side(blank, self, self.sizes), active, state)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        raise TypeError("This world lives on the host, so only runs and `rl.evaluate` can step it.")

    def world_state(self, state: WorldView) -> Tree:
        return state.state


@final
class FixedWorld(AbstractFixedEnv, AbstractHostWorld):
    """A shared world, whose view is a `WorldView`. Only a central critic needs its state."""

    def __init__(self, outline: Outline, reads_state: bool):
        self.observation_space = outline.observation_space
        self.action_space = outline.action_space
        self.agents = (sum(jax.tree.leaves(outline.sizes)),)
        self.reads_state = reads_state
        self._outline: Outline = outline

    def _key(self) -> object:
        shapes, structure = jax.tree.flatten((self._outline.sizes, self._outline.state_shapes))
        return super()._key(), tuple(shapes), structure, self.reads_state

    def blank_view(self) -> WorldView:
        view = self._outline.blank_view()
        if self.reads_state:
            return view
        return view._replace(state=None)

    def obs_in(self, view: WorldView) -> Obs:
        return view.obs

    def completed(self, steps: Transition) -> Transition:
        now = steps.obs
        ahead = steps.next_obs
        steps = replace(
            steps, obs=now.obs, next_obs=ahead.obs, active=now.active, next_active=ahead.active
        )
        if not self.reads_state:
            return steps
        each = jax.vmap(jax.vmap(lambda view: critic_obs(self._outline, view, view.obs)))
        return replace(steps, critic_obs=each(now), next_critic_obs=each(ahead))
