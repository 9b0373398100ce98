"""Settings of the on-policy presets, each tuned on a benchmark that papers use."""

import math

import jax
import optax
from jax.nn import initializers

from ..core._images import has_image
from ..core._schedules import LinearSchedule
from ..core._spaces import continuous_parts
from ..host._gymnasium import GymnasiumEnv
from ..runs._on_policy import OnPolicyRun
from ..runs._sources import Env, as_env
from ..support._arguments import as_coefficient, as_count
from ..support._types import Count, Key, Tree
from ._assemble import Default
from ._on_policy import ppo, pqn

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
    "scale_rewards": False,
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
    env: Env, *, steps: Count = Default(10_000_000), key: Key, **settings: Tree
) -> OnPolicyRun:
    """PQN with its authors' settings for MinAtar, but three times their rate.

    It takes the keywords of `pqn`. Over `steps` steps, a `learning_rate` that is a number falls
    linearly to 0, and `train` refuses to go on. Epsilon falls from 1 to 0.05 in the first tenth.
    With fewer environments than the recipe's 128, the default `horizon` grows so that an update
    has as many steps.
    """
    return pqn(**_fit(env, _PQN_MINATAR, steps, settings), key=key)


def ppo_minatar(
    env: Env, *, steps: Count = Default(10_000_000), key: Key, **settings: Tree
) -> OnPolicyRun:
    """PPO for MinAtar. It takes the keywords of `ppo`, and `steps` as `pqn_minatar` does."""
    return ppo(**_fit(env, _PPO_MINATAR, steps, settings), key=key)


def ppo_mujoco(
    env: Env, *, steps: Count = Default(1_000_000), key: Key, **settings: Tree
) -> OnPolicyRun:
    """PPO for locomotion. It takes the keywords of `ppo`, and `steps` as `pqn_minatar` does.

    It has scaled rewards, orthogonal weights, a clipped value loss and a limit on the divergence.
    An update has at least 2,048 steps, of however many environments.
    """
    keywords = _fit(env, _PPO_MUJOCO, steps, settings)
    continuous_parts(keywords["env"].action_space, "`ppo_mujoco`")
    return ppo(**keywords, key=key)


def _fit(env: Env, recipe: Tree, steps: Count, settings: Tree) -> dict[str, Tree]:
    """A preset's keywords, with the recipe's `horizon`, norm and schedules fitted to the run."""
    env = as_env(env)
    usual = env.num_envs if isinstance(env, GymnasiumEnv) else recipe["num_envs"]
    num_envs = as_count(settings.get("num_envs", usual), "num_envs")
    horizon = recipe["horizon"] * math.ceil(recipe["num_envs"] / num_envs)
    fitted = {"env": env, "num_envs": num_envs, "horizon": horizon}
    if not has_image(env.observation_space):
        fitted["conv_norm"] = False
    keywords = recipe | fitted | settings
    per_update = num_envs * as_count(keywords["horizon"], "horizon")
    updates = math.ceil(as_count(steps, "steps") / per_update)
    if not callable(rate := keywords["learning_rate"]):
        rate = as_coefficient(rate, "learning_rate")
        keywords["learning_rate"] = LinearSchedule(rate, 0, updates)
    if "epsilon" in recipe and "epsilon" not in settings:
        keywords["epsilon"] = LinearSchedule(1.0, recipe["epsilon"], updates // 10)
    elif callable(rate) and not isinstance(steps, Default):
        raise ValueError("`steps` would have no effect beside your own schedules: leave it out.")
    return keywords
