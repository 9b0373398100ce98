"""The tasks of dm_control, as the papers on learning from few steps play them."""

import envpool
import gymnasium
import numpy as np

REPEAT = 2


class ControlTask(gymnasium.Env):
    """One of EnvPool's tasks, with each action taken twice and the observation as one vector.

    EnvPool's own `frame_skip` counts steps of the physics, and pays only the last one's reward.
    """

    def __init__(self, name):
        self.name = name
        self.pool = self._pool(seed=0)
        size = gymnasium.spaces.flatdim(self.pool.observation_space)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = self.pool.action_space

    def _pool(self, seed):
        return envpool.make_gymnasium(self.name, num_envs=1, num_threads=1, seed=seed)

    def reset(self, *, seed=None, options=None):
        if seed is not None:  # EnvPool takes a seed only when it is built.
            self.pool = self._pool(seed % 2**31)
        obs, _ = self.pool.reset()
        return _joined(obs), {}

    def step(self, action):
        total = 0.0
        for _ in range(REPEAT):
            obs, reward, terminated, truncated, _ = self.pool.step(action[None])
            total += float(reward[0])
            if terminated[0] or truncated[0]:
                break
        return _joined(obs), total, bool(terminated[0]), bool(truncated[0]), {}


def _joined(obs):
    return np.concatenate([np.ravel(part) for part in obs.values()], dtype=np.float32)
