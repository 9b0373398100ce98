"""The SAC workload in SBX, on Gymnasium's Pendulum."""

import sbx
from harness import serve


def setup(iterations):
    model = sbx.SAC("MlpPolicy", "Pendulum-v1", buffer_size=100_000, learning_starts=1, seed=0)

    def work():
        model.learn(iterations, reset_num_timesteps=False, log_interval=None)
        return iterations

    return work


serve(setup)
