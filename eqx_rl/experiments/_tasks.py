"""Finding an environment by its name."""

import importlib.util
from collections.abc import Callable

from ..core._env import AbstractEnv
from ..envs._brax import BraxEnv
from ..envs._craftax import CraftaxEnv
from ..envs._foreign import suggest
from ..envs._gymnax import GymnaxEnv, gymnax_tasks
from ..envs._jaxmarl import JaxMARLEnv
from ..envs._jumanji import JumanjiEnv
from ..envs._navix import NavixEnv
from ..envs._pgx import PgxEnv
from ..envs._playground import PlaygroundEnv
from ..host._gymnasium import GymnasiumEnv
from ..host._minigrid import PREFIXES as MINIGRID_PREFIXES
from ..support._arguments import as_optional_count
from ..support._extras import import_extra
from ..support._types import Count

_JAX_SUITES: dict[str, Callable[[str], AbstractEnv]] = {
    "gymnax": GymnaxEnv,
    "brax": BraxEnv,
    "craftax": CraftaxEnv,
    "jaxmarl": JaxMARLEnv,
    "jumanji": JumanjiEnv,
    "navix": NavixEnv,
    "pgx": PgxEnv,
    "playground": PlaygroundEnv,
}
_VECTORIZATIONS = {"gymnasium": "sync", "envpool": "envpool", "ale": "ale"}
SUITES = (*_JAX_SUITES, *_VECTORIZATIONS)


def make_env(
    name: str, *, suite: str | None = None, num_envs: Count | None = None
) -> AbstractEnv | GymnasiumEnv:
    """The environment of this name, at its defaults. An unknown name gets the nearest ones.

    The name is only looked up, so it may come from a file or a command line. Gymnasium's form
    `module:Task-v0`, which imports a module, is refused.

    Args:
        name: The task's name in its suite.
        suite: `"gymnax"`, `"brax"`, `"craftax"`, `"jaxmarl"`, `"jumanji"`, `"navix"`, `"pgx"`,
            `"playground"`, `"gymnasium"`, `"envpool"` or `"ale"`. By default gymnax if that has the
            name, and otherwise Gymnasium.
        num_envs: For the last three, as for `GymnasiumEnv`. In JAX, the run decides it.

    Example:
        ```python
        pendulum = rl.make_env("Pendulum-v1")
        ```
    """
    if not isinstance(name, str) or ":" in name:
        raise ValueError(
            f"`name` must be a task's name, without a module, got {name!r}. For a task of your "
            "own, use `rl.GymnasiumEnv`."
        )
    num_envs = as_optional_count(num_envs, "num_envs")
    suite = suite_of(name, suite)
    if suite in _VECTORIZATIONS:
        _check_host_has(name, suite)
        return GymnasiumEnv(name, num_envs=num_envs, vectorization=_VECTORIZATIONS[suite])
    if num_envs is not None:
        raise ValueError(
            f"A task of {suite} has no `num_envs`: pass that to the preset or the run."
        )
    return _JAX_SUITES[suite](name)


def suite_of(name: str, suite: str | None) -> str:
    if suite is not None:
        if suite not in SUITES:
            raise ValueError(f"There is no suite {suite!r}. {suggest(suite, SUITES)}")
        return suite
    known = gymnax_tasks()
    if name in known:
        return "gymnax"
    if importlib.util.find_spec("gymnasium") is not None:
        known += _gymnasium_tasks(name)
    if name not in known:
        raise ValueError(
            f"Neither gymnax nor Gymnasium has a task {name!r}. {suggest(name, known)} For a task "
            "of another suite, name that too."
        )
    return "gymnasium"


def is_on_host(suite: str) -> bool:
    return suite in _VECTORIZATIONS


def _check_host_has(name: str, suite: str) -> None:
    if suite == "envpool":
        known = import_extra("envpool", "envpool", "The suite envpool").list_all_envs()
    else:
        known = _gymnasium_tasks(name)
    if name not in known:
        raise ValueError(f"The suite {suite} has no task {name!r}. {suggest(name, known)}")


def _gymnasium_tasks(name: str) -> list[str]:
    """Those that are registered, once the library that `name` seems to be from is imported."""
    gymnasium = import_extra("gymnasium", "gymnasium", "A Gymnasium environment")
    if name.startswith("ALE/"):
        import_extra("ale_py", "atari", "An Atari game")
    if name.startswith(MINIGRID_PREFIXES):
        import_extra("minigrid", "minigrid", "A MiniGrid task")
    return list(gymnasium.registry)
