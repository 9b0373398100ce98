"""Small tasks in their own units, as a user would write them, each with a simple expert."""

import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl


class Shop(rl.AbstractEnv):
    """Order 0 to 5 crates of 100 items a day, for delivery overnight. Rewards are in cents."""

    observation_space = property(lambda _: rl.Box(0.0, 2_000.0, (2,)))
    action_space = property(lambda _: rl.Discrete(6))

    def reset(self, *, key):
        state = jr.uniform(key, maxval=500.0), jnp.int32(0)
        return state, self.observe(state)

    def observe(self, state):
        stock, day = state
        return jnp.stack([stock, day % 7])

    def step(self, state, action, *, key):
        stock, day = state
        demand = jnp.where(day % 7 >= 5, 350, 120) * jr.uniform(key, minval=0.7, maxval=1.3)
        sold = jnp.minimum(stock, demand)
        profit = 500 * sold - 300 * 100 * action - 40 * (stock - sold)
        state = jnp.minimum(stock - sold + 100 * action, 2_000), day + 1
        return state, rl.Step(self.observe(state), profit, False, day + 1 >= 56)

    @staticmethod
    def expert(obs, key):
        stock, weekday = obs
        left = jnp.maximum(stock - jnp.where(weekday >= 5, 350, 120), 0)
        wanted = jnp.where((weekday == 4) | (weekday == 5), 420, 170)
        return jnp.clip(jnp.round((wanted - left) / 100), 0, 5).astype(int)


class Heating(rl.AbstractEnv):
    """Keep a room at 294 kelvin for a day, with up to 5,000 watts, set every quarter of an hour."""

    observation_space = property(lambda _: rl.Box(250.0, 330.0, (2,)))
    action_space = property(lambda _: rl.Box(0.0, 5_000.0, (1,)))

    def reset(self, *, key):
        low, high = jnp.array([286.0, 268.0]), jnp.array([298.0, 288.0])
        temperatures = jr.uniform(key, (2,), minval=low, maxval=high)
        return (temperatures, jnp.int32(0)), temperatures

    def step(self, state, action, *, key):
        (inside, outside), time = state
        inside += 0.04 * (outside - inside) + action[0] / 3_000
        temperatures = jnp.stack([inside, outside + 0.1 * jr.normal(key)])
        cost = 0.002 * jnp.abs(inside - 294) + 2e-7 * action[0]
        return (temperatures, time + 1), rl.Step(temperatures, -cost, False, time + 1 >= 96)

    @staticmethod
    def expert(obs, key):
        inside, outside = obs
        return jnp.clip(3_000 * (294 - inside - 0.04 * (outside - inside)), 0, 5_000)[None]


class Docking(rl.AbstractEnv):
    """Stop a barge within 20 metres of a berth. Thrust costs fuel, and only arriving pays."""

    observation_space = property(lambda _: rl.Box(-2_000.0, 2_000.0, (2,)))
    action_space = property(lambda _: rl.Box(-40_000.0, 40_000.0, (1,)))

    def reset(self, *, key):
        motion = jnp.stack([jr.uniform(key, minval=200.0, maxval=400.0), 0.0])
        return (motion, jnp.int32(0)), motion

    def step(self, state, action, *, key):
        (position, speed), time = state
        speed = 0.95 * speed + action[0] / 200_000
        position = jnp.clip(position + 5 * speed, -500, 1_000)
        has_docked = (jnp.abs(position) < 20) & (jnp.abs(speed) < 1)
        reward = 5_000.0 * has_docked - 5 * jnp.abs(action[0]) / 40_000
        motion = jnp.stack([position, speed])
        return (motion, time + 1), rl.Step(motion, reward, has_docked, time + 1 >= 150)

    @staticmethod
    def expert(obs, key):
        position, speed = obs
        return jnp.clip(-600 * position - 30_000 * speed, -40_000, 40_000)[None]
