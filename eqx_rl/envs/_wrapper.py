"""The base of an environment that changes another."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from ..core._data import Step
from ..core._env import AbstractEnv, State, checked_reset, checked_step
from ..core._spaces import Space
from ..core._world import refuse_sides
from ..support._tree import copy, describe
from ..support._types import Action, Key, Obs, Tree


@final
class _Forwarded:
    """Like a property that reads `self.env`, except that a subclass may make it a field."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:  # A dataclass would take anything else for the field's default.
            raise AttributeError(self._name)
        return getattr(wrapper.env, self._name)


class AbstractWrapper(AbstractEnv):
    """An environment around another one, to which it forwards all that a subclass does not define.

    Override `reset`, `step` or a space. To keep the rest of a `Step`, its `info` included, change
    it with `dataclasses.replace`.

    Attributes:
        env: The environment inside. Its attributes, such as `params`, are the wrapper's too. A
            method among them that takes a state needs `inner_state(state)`.

    Example:
        ```python
        class Centred(rl.AbstractWrapper):
            def step(self, state, action, *, key):
                state, step = self.env.step(state, action, key=key)
                info = {"centred": abs(step.obs[0]) < 0.5}
                return state, rl.Step(step.obs, step.reward, step.terminated, step.truncated, info)


        rl.check_env(Centred(env), steps=10)
        ```
    """

    env: AbstractEnv
    if TYPE_CHECKING:

        @property
        def observation_space(self) -> Space: ...

        @property
        def action_space(self) -> Space: ...

    else:
        observation_space = _Forwarded()
        action_space = _Forwarded()

    def __check_init__(self) -> None:
        _check_wrappable(self.env)

    def _wrap(self, env: AbstractEnv, *, takes_sides: bool = False) -> None:
        _check_wrappable(env)
        if not takes_sides:
            refuse_sides(env, type(self).__name__)
        self.env = copy(env)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env" or any(name in vars(x) for x in type(self).mro()):
            return object.__getattribute__(self, name)  # A property's own error must not be hidden.
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> AbstractEnv:
        """The environment inside all wrappers."""
        if isinstance(self.env, AbstractWrapper):
            return self.env.unwrapped
        return self.env

    @property
    def costly_reset(self) -> bool:
        return self.env.costly_reset

    @property
    def takes_turns(self) -> bool | None:
        return self.env.takes_turns

    @property
    def has_sides(self) -> bool:
        return self.env.has_sides

    def active_agents(self, state: State) -> Tree:
        return self._ask_inside(self.env.active_agents, state)

    @property
    def _agents_can_leave(self) -> bool:
        is_own = type(self).active_agents is not AbstractWrapper.active_agents
        return is_own or self.env._agents_can_leave

    def world_state(self, state: State) -> Tree:
        return self._ask_inside(self.env.world_state, state)

    def _ask_inside(self, method: Callable[[State], Tree], state: State) -> Tree:
        try:
            return method(self.inner_state(state))
        except Exception as error:
            if type(self).inner_state is AbstractWrapper.inner_state:
                name = type(self).__name__
                error.add_note(f"If {name} has a state of its own, give it `inner_state(state)`.")
            raise

    def inner_state(self, state: State) -> State:
        """The state of `env` within this wrapper's. By default they are the same."""
        return state

    def draw(self, states: list[State], path: Path) -> None:
        self.env.draw(list(map(self.inner_state, states)), path)

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        return checked_reset(self.env, key)

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        return checked_step(self.env, state, action, key)


def _check_wrappable(env: object) -> None:
    if not isinstance(env, AbstractEnv):
        raise TypeError(
            f"`env` must be one `rl.AbstractEnv`, such as `rl.GymnaxEnv(name)`, got "
            f"{describe(env)}. A Gymnasium environment takes Gymnasium's own wrappers, in a "
            "function that you give to `rl.GymnasiumEnv`."
        )
