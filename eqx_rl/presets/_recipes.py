"""Settings of the on-policy presets, each tuned on a benchmark that papers use."""

import math
from typing import Any

import jax
import optax
from jax.nn import initializers

from ..agents._ppo import PPO
from ..agents._pqn import PQN
from ..core._learner import LinearSchedule
from ..runs._environments import Env
from ..runs._on_policy import OnPolicyRun
from ..support._arguments import as_coefficient, as_count
from ..support._types import Count, Key
from ._on_policy import ppo, pqn
from ._settings import with_defaults
from ._task import Task

_PQN_MINATAR = {
    "hidden": (128,),
    "conv_norm": True,
    "weight_init": initializers.he_normal(),
    "learning_rate": 1.5e-3,
    "optimizer": optax.radam,
    "lambda_": 0.65,
    "epsilon": 0.05,  # Where it ends.
    "hold_noise": 1,
    "dueling": False,
    "scale_rewards": None,
    "num_epochs": 2,
    "num_minibatches": 32,
    "normalize": False,
    "num_envs": 128,
    "horizon": 32,
}
_PPO_MINATAR = {
    "hidden": (64,),
    "share_encoder": True,
    "activation": jax.nn.relu,
    "hold_noise": 1,
    "advantage_floor": None,
    "conv_norm": True,
    "weight_init": initializers.he_normal(),
    "learning_rate": 2e-3,
    "lambda_": 0.8,
    "entropy_weight": 0.02,
    # Where a policy is stuck, its advantages are noise, which normalised would drown the entropy.
    "normalize_advantages": False,
    "normalize_values": False,
    "scale_rewards": True,
    "num_epochs": 2,
    "num_minibatches": 16,
    "normalize": False,
    "num_envs": 128,
    "horizon": 32,
}
_PPO_MUJOCO = {
    "activation": jax.nn.tanh,
    "weight_init": initializers.orthogonal(math.sqrt(2)),
    "std": 0.6,
    "std_gain": 1.0,
    "hold_noise": 1,
    "advantage_floor": None,
    "learning_rate": 3e-4,
    "entropy_weight": 0.0,
    "value_clip": 0.2,
    "max_kl": 0.1,
    "normalize_values": False,
    "scale_rewards": True,
    "num_epochs": 10,
    "num_minibatches": 32,
    "num_envs": 16,
    "horizon": 128,
}


def pqn_minatar(
    env: Env, *, steps: Count | None = None, key: Key, **settings: Any
) -> OnPolicyRun[PQN, Any]:
    """PQN with its authors' settings for MinAtar, but three times their rate.

    It takes the keywords of `pqn`. Over `steps` steps, by default 10 million, a `learning_rate`
    that is a number falls linearly to 0, and `train` refuses to go on. Epsilon falls from 1 to 0.05
    in the first tenth. With fewer environments than the recipe's 128, the default `horizon` grows
    so that an update has as many steps.
    """
    return pqn(**_fit(env, _PQN_MINATAR, steps, 10_000_000, settings), key=key)


def ppo_minatar(
    env: Env, *, steps: Count | None = None, key: Key, **settings: Any
) -> OnPolicyRun[PPO, Any]:
    """PPO for MinAtar. It takes the keywords of `ppo`, and `steps` as `pqn_minatar` does."""
    return ppo(**_fit(env, _PPO_MINATAR, steps, 10_000_000, settings), key=key)


def ppo_mujoco(
    env: Env, *, steps: Count | None = None, key: Key, **settings: Any
) -> OnPolicyRun[PPO, Any]:
    """PPO for locomotion. It takes the keywords of `ppo`, and `steps` as `pqn_minatar` does.

    It has scaled rewards, orthogonal weights, a clipped value loss and a limit on the divergence.
    An update has at least 2,048 steps, of however many environments. By default `steps` is a
    million.
    """
    keywords = _fit(env, _PPO_MUJOCO, steps, 1_000_000, settings)
    Task(keywords["env"]).check_continuous("`ppo_mujoco`")
    return ppo(**keywords, key=key)


def _fit(
    env: Env,
    recipe: dict[str, Any],
    steps: Count | None,
    usual_steps: int,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """A preset's keywords, with the recipe's `horizon`, norm and schedules fitted to the run."""
    sizes = "num_envs", "horizon"  # As in `ppo`, `None` asks for the default.
    settings = {name: x for name, x in settings.items() if x is not None or name not in sizes}
    task = Task(env, num_envs=settings.get("num_envs"), usual_num_envs=recipe["num_envs"])
    horizon = recipe["horizon"] * math.ceil(recipe["num_envs"] / task.num_envs)
    fitted = {"env": task.env, "num_envs": task.num_envs, "horizon": horizon}
    if not task.has_image or settings.get("encoder") is not None:
        fitted["conv_norm"] = False
    keywords = with_defaults(settings, **recipe | fitted)
    per_update = task.num_envs * as_count(keywords["horizon"], "horizon")
    updates = math.ceil(as_count(usual_steps if steps is None else steps, "steps") / per_update)
    rate = keywords["learning_rate"]
    if not callable(rate):
        rate_schedule = LinearSchedule(as_coefficient(rate, "learning_rate"), 0, updates)
        keywords["learning_rate"] = rate_schedule
    if "epsilon" in keywords and "epsilon" not in settings:
        keywords["epsilon"] = LinearSchedule(1.0, recipe["epsilon"], updates // 10)
    elif callable(rate) and steps is not None:
        raise ValueError("`steps` would have no effect beside your own schedules: leave it out.")
    return keywords
