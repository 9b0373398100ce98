"""The two small workloads in the Python package of rl-tools, which steps Gymnasium's Pendulum.

It compiles its C++ for these sizes at each start, and so needs g++ or clang++.
"""

import gymnasium
import numpy as np
import rltools
from common.serving import serve
from common.sizes import SMALL_PPO, SMALL_SAC

ENDLESS = 10**9
SHARED = {"enable_evaluation": False, "force_recompile": True, "EPISODE_STEP_LIMIT": 200}


def pendulum():
    env = gymnasium.make(SMALL_PPO.env, disable_env_checker=True)
    env = gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env.reset(seed=0)
    return env


def widths(hidden):
    sizes = {"HIDDEN_DIM": hidden[0], "NUM_LAYERS": len(hidden) + 1}
    return {f"{part}_{name}": x for part in ("ACTOR", "CRITIC") for name, x in sizes.items()}


def ppo():
    return rltools.PPO(
        pendulum,
        STEP_LIMIT=ENDLESS,
        N_ENVIRONMENTS=SMALL_PPO.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=SMALL_PPO.horizon,
        N_EPOCHS=SMALL_PPO.epochs,
        BATCH_SIZE=SMALL_PPO.envs * SMALL_PPO.horizon // SMALL_PPO.minibatches,
        **widths(SMALL_PPO.hidden),
        **SHARED,
    )


def sac():
    return rltools.SAC(
        pendulum,
        STEP_LIMIT=ENDLESS,
        REPLAY_BUFFER_CAP=SMALL_SAC.capacity,
        N_WARMUP_STEPS=SMALL_SAC.batch,
        ACTOR_BATCH_SIZE=SMALL_SAC.batch,
        CRITIC_BATCH_SIZE=SMALL_SAC.batch,
        **widths(SMALL_SAC.hidden),
        **SHARED,
    )


def setup(algorithm):
    state = None

    def work(updates):
        nonlocal state
        if state is None:  # In the first call, which is where compilation is timed.
            state = {"small_ppo": ppo, "small_sac": sac}[algorithm]().State(0)
        for _ in range(updates):
            state.step()
        return updates

    return work


serve(setup)
