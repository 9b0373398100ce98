"""Tasks whose only reward is for reaching a goal, with and without hindsight."""

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl

from .protocols import EPISODES, TEST_SEED, population, row, train


class BitFlipping(rl.AbstractEnv):
    """Each action flips one bit, until all are the goal's (Andrychowicz et al., 2017)."""

    bits: int = eqx.field(static=True)
    action_space = property(lambda self: rl.Discrete(self.bits))

    @property
    def observation_space(self):
        return dict.fromkeys(
            ["observation", "achieved_goal", "desired_goal"], rl.Box(0, 1, (self.bits,))
        )

    @staticmethod
    def reward_of(achieved, desired):
        reached = (achieved == desired).all()
        return reached - 1.0, reached

    def observe(self, bits, goal):
        return (bits, goal), {"observation": bits, "achieved_goal": bits, "desired_goal": goal}

    def reset(self, *, key):
        return self.observe(*jr.bernoulli(key, shape=(2, self.bits)).astype(float))

    def step(self, state, action, *, key):
        state, obs = self.observe(jnp.abs(state[0] - (jnp.arange(self.bits) == action)), state[1])
        reward, reached = self.reward_of(*state)
        return state, rl.Step(obs, reward, reached, False, {"success": reached})


class Reaching(rl.AbstractEnv):
    """A point with inertia is pushed through a cube of side 2, to within 0.05 of a goal."""

    action_space = property(lambda _: rl.Box(-1, 1, (3,)))

    @property
    def observation_space(self):
        place = rl.Box(-1, 1, (3,))
        return {"observation": rl.Box(-1, 1, (6,)), "achieved_goal": place, "desired_goal": place}

    @staticmethod
    def reward_of(achieved, desired):
        reached = jnp.linalg.norm(achieved - desired) < 0.05
        return reached - 1.0, reached

    def observe(self, place, speed, goal):
        obs = {"observation": jnp.r_[place, speed], "achieved_goal": place, "desired_goal": goal}
        return (place, speed, goal), obs

    def reset(self, *, key):
        place, goal = jr.uniform(key, (2, 3), minval=-0.8, maxval=0.8)
        return self.observe(place, jnp.zeros(3), goal)

    def step(self, state, action, *, key):
        place, speed, goal = state
        speed = (speed + action) / 2
        state, obs = self.observe(jnp.clip(place + 0.1 * speed, -1, 1), speed, goal)
        reward, reached = self.reward_of(state[0], goal)
        return state, rl.Step(obs, reward, reached, False, {"success": reached})


TASKS = {"Flipping 15 bits": (BitFlipping(15), 15), "Reaching": (Reaching(), 50)}


def with_and_without(task, preset, steps, seeds=4):
    """The percentage of episodes that reach their goal."""
    env, rows = rl.TimeLimit(*TASKS[task]), []
    for note, reward_of in ("without hindsight", None), ("with hindsight", env.env.reward_of):
        runs = population(lambda key, f=reward_of: preset(env, hindsight=f, key=key), seeds)
        agents, key = train(runs, steps)[0].agent, jr.key(TEST_SEED)
        _, info = rl.evaluate(agents, env, episodes=4 * EPISODES, key=key, info=True)
        rows.append(row(steps, 100 * info["success"].mean(1), f"{note}; percent of goals reached"))
    return rows
