"""Looking into Gymnasium's own objects, single or vector, and copying them."""

import copy
import inspect
import itertools
from typing import Any

from ..support._code import is_from
from ._settings import snapshot

LIFE_OPTIONS = "episodic_life", "life_loss_info"
_PLAIN_PACKAGES = (
    "ale_py",
    "envpool",
    "gymnasium.core",
    "gymnasium.envs.box2d",
    "gymnasium.envs.classic_control",
    "gymnasium.envs.mujoco",
    "gymnasium.envs.toy_text",
    "gymnasium.wrappers.atari_preprocessing",
    "gymnasium.wrappers.common",
    "gymnasium.wrappers.stateful_observation",
    "gymnasium.wrappers.stateful_reward",
    "minigrid",
)


def is_vector(env: object) -> bool:
    from gymnasium.vector import VectorEnv

    return isinstance(env, VectorEnv)


def layers_of(env: Any) -> list[Any]:
    """The wrappers of `env`, outermost first, and then the environment inside them."""
    import gymnasium

    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def is_plain(env: Any) -> bool:
    """Whether `env` is known to compute nothing with JAX, and not to mind which thread steps it.

    That holds for the libraries' own tasks, unless they render or call a function of the user's.
    """
    from gymnasium.vector import SyncVectorEnv

    if type(env) is SyncVectorEnv:
        return all(_is_plain_layer(layer) for x in env.envs for layer in layers_of(x))
    return all(map(_is_plain_layer, layers_of(env)))


def has_plain_entry_point(env: Any) -> bool:
    """Whether `env` was made from the name of one of the libraries' own tasks."""
    entry_point = getattr(env.spec, "entry_point", None)
    return isinstance(entry_point, str) and entry_point.startswith(_PLAIN_PACKAGES)


def _is_plain_layer(layer: Any) -> bool:
    kind = type(layer)
    if not is_from(kind, *_PLAIN_PACKAGES) or getattr(layer, "render_mode", None):
        return False
    # A wrapper may hold a function of the user's, and a script may have replaced a method.
    held = [x for x in vars(layer).values() if callable(x) and not isinstance(x, type)]
    return all(is_from(x, *_PLAIN_PACKAGES) for x in (*held, kind.step, kind.reset))


def each_has(env: Any, name: str) -> bool:
    """Whether each single environment in `env`, or one of its wrappers, has this attribute."""
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    if not is_vector(env):
        return env.has_wrapper_attr(name)
    is_generic = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return is_generic and all(env.unwrapped.call("has_wrapper_attr", name))


def singles_in(env: Any) -> list[Any]:
    """The environments of this process that `env` steps, without their wrappers."""
    return [x.unwrapped for x in getattr(env.unwrapped, "envs", [env])]


def copy_of(env: Any) -> Any:
    """An independent environment with the same settings, or `None` if there can be none.

    One that renders is not copied, since its window or its videos are the user's.
    """
    from gymnasium.vector import AsyncVectorEnv

    if isinstance(env.unwrapped, AsyncVectorEnv) or getattr(env, "render_mode", None):
        return None
    if _has_closure_over_env(env):
        return None
    try:
        twin = copy.deepcopy(env)
    except Exception:  # It holds a socket, a lock or a simulator's own object.
        return None
    for single, copied in zip(singles_in(env), singles_in(twin)):
        copied.spec = single.spec  # MuJoCo's and Box2D's tasks are copied by building them again.
    return twin if snapshot(twin) == snapshot(env) else None


def _has_closure_over_env(env: Any) -> bool:
    """Functions are not copied, so in a copy such a one would read the original."""
    import gymnasium

    singles = getattr(env.unwrapped, "envs", [])
    for layer in itertools.chain(*map(layers_of, [env, *singles])):
        for function in filter(inspect.isfunction, vars(layer).values()):
            variables = inspect.getclosurevars(function)
            read = *variables.nonlocals.values(), *variables.globals.values()
            if any(isinstance(x, gymnasium.Env) for x in (*read, *(function.__defaults__ or ()))):
                return True
    return False


def restarts_at_lost_life(env: Any) -> bool:
    """Whether a vector environment resets an Atari game at each life, where no pool can stop it."""
    from gymnasium.vector import SyncVectorEnv

    if not is_vector(env) or type(env) is SyncVectorEnv:
        return False
    if env.unwrapped.spec:
        arguments = env.unwrapped.spec.kwargs
    else:
        arguments = {}
    if any(map(arguments.get, LIFE_OPTIONS)):
        return True
    name = "terminal_on_life_loss"
    return each_has(env, name) and any(env.unwrapped.get_attr(name))
