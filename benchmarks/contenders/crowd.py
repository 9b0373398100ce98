"""A preset's shared team, in a world whose step costs little and is linear in the agents."""

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from common.serving import serve

import eqx_rl as rl


class Gather(rl.AbstractEnv):
    """Walkers on a line, who pay for their distance from the centre of the crowd."""

    walkers: int = eqx.field(static=True)
    observation_space = property(lambda _: rl.Box(-np.inf, np.inf, (1,)))
    action_space = property(lambda _: rl.Discrete(2))

    def world_state(self, state):
        return jnp.std(state, 0)

    def reset(self, *, key):
        offsets = jr.normal(key, (self.walkers, 1))
        return offsets, offsets

    def step(self, state, action, *, key):
        moved = state + 0.1 * (2 * action[:, None] - 1)
        offsets = moved - moved.mean()
        return offsets, rl.Step(offsets, -abs(offsets[:, 0]), False, False)


def setup(preset, agents, **settings):
    env = rl.TimeLimit(Gather(agents), 50)
    run = eqx.filter_jit(getattr(rl.presets, preset))(env, num_envs=8, **settings, key=jr.key(0))

    def work(iterations):
        nonlocal run
        steps = iterations * run.steps_per_iteration
        run, _ = rl.train(run, steps, progress=False, donate=True, records=1)
        return steps

    return work


serve(setup)
