"""PPO on a task with a discrete and a continuous action at once, beside the best possible play."""

import argparse

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl

EPISODE = 10
REACH = (1.0, 2.0, 3.0)
FUEL = (0.0, 0.2, 0.4)


class Launcher(rl.AbstractEnv):
    """Throws parcels at targets up to 3 m away, with one of three springs drawn back some way.

    A throw pays 1, less its miss and the spring's fuel. One spring at a time is out of order.
    """

    @property
    def observation_space(self):
        seen = {"distance": rl.Box(0, 3, ()), "broken": rl.Discrete(3)}
        return rl.Masked(seen, {"spring": rl.Box(False, True, (3,), bool), "draw": None})

    @property
    def action_space(self):
        return {"spring": rl.Discrete(3), "draw": rl.Box(0, 1, ())}

    def reset(self, *, key):
        distance_key, broken_key = jr.split(key)
        broken = jr.randint(broken_key, (), 0, 3)
        state = {"distance": jr.uniform(distance_key, maxval=3), "broken": broken}
        return state, rl.Masked(state, {"spring": jnp.arange(3) != broken, "draw": None})

    def step(self, state, action, *, key):
        spring = action["spring"]
        miss = abs(jnp.array(REACH)[spring] * action["draw"] - state["distance"])
        reward = 1 - miss - jnp.array(FUEL)[spring]
        state, obs = self.reset(key=key)
        return state, rl.Step(obs, reward, False, False, info={"miss": miss})


def best_play(obs, key):
    distance, reach = obs.obs["distance"], jnp.array(REACH)
    losses = jnp.maximum(distance - reach, 0) + jnp.array(FUEL)
    spring = jnp.argmin(jnp.where(obs.legal["spring"], losses, jnp.inf))
    return {"spring": spring, "draw": jnp.minimum(distance / reach[spring], 1)}


def make_run(env, steps, key):
    """No throw affects the next, so there is nothing to discount."""
    updates = max(int(steps) // 1024, 1)
    rate, entropy = (rl.LinearSchedule(first, 0.0, updates) for first in (3e-3, 0.05))
    return rl.presets.ppo(
        env, learning_rate=rate, entropy_weight=entropy, gamma=0.0, min_std=0.02, key=key
    )


def main():
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--steps", type=float, default=500_000, help="environment steps per member")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.members < 1 or args.steps < 1:
        parser.error("--members and --steps must be positive")

    rl.use_cpu_cores()
    env, (train_key, test_key) = rl.TimeLimit(Launcher(), EPISODE), jr.split(jr.key(args.seed))
    make = eqx.filter_jit(eqx.filter_vmap(lambda key: make_run(env, args.steps, key)))
    runs, _ = rl.train(make(jr.split(train_key, args.members)), args.steps, donate=True)

    print(f"best play: return {rl.evaluate(best_play, env, episodes=256, key=test_key).mean():.2f}")
    returns, info = rl.evaluate(runs.agent, env, episodes=256, key=test_key, info=True)
    for i, (score, miss) in enumerate(zip(returns.mean(1), info["miss"].mean(1))):
        print(f"member {i}: return {score:.2f}, with a last throw {miss:.2f} m off")


if __name__ == "__main__":
    main()
