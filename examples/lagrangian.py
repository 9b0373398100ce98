"""PPO under a limit on a cost from `info`, by a Lagrange multiplier (Tessler et al., 2019).

CartPole pays more the further right the cart is, and beyond 0.5 each step costs 1. Without the
limit, the agent spends most of its time there.
"""

import argparse
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl


class Lagrangian(rl.AbstractAgentWrapper):
    """Charges its agent for each unit of cost, at a price that rises while the limit is passed."""

    limit: jax.Array = eqx.field(converter=jnp.asarray, default=0.1)
    rate: jax.Array = eqx.field(converter=jnp.asarray, default=0.2)
    multiplier: jax.Array = eqx.field(converter=jnp.asarray, default=0.0)
    reads_info = ("cost",)

    def transform(self, steps):
        reward = steps.reward - self.multiplier * steps.info["cost"]
        return dataclasses.replace(steps, reward=reward)

    def update(self, steps, *, key):
        agent, report = super().update(steps, key=key)
        cost = steps.info["cost"].mean(where=steps.active)
        multiplier = jnp.maximum(self.multiplier + self.rate * (cost - self.limit), 0)
        agent = dataclasses.replace(agent, multiplier=multiplier)
        return agent, report.with_metrics(cost=cost, multiplier=multiplier)


def make_run(env, key, limit=0.1, **settings):
    return rl.presets.ppo(env, wrap=lambda agent: Lagrangian(agent, limit), **settings, key=key)


class Tempting(rl.AbstractWrapper):
    def step(self, state, action, *, key):
        state, step = self.env.step(state, action, key=key)
        position = step.obs[0]
        info = {"cost": (position > 0.5).astype(float)}
        return state, dataclasses.replace(step, reward=1 + position / 2, info=info)


def tempting_in_gymnasium():
    import gymnasium

    class Tempting(gymnasium.Wrapper):
        def step(self, action):
            obs, _, terminated, truncated, _ = self.env.step(action)
            return obs, 1 + obs[0] / 2, terminated, truncated, {"cost": float(obs[0] > 0.5)}

    return Tempting(gymnasium.make("CartPole-v1"))


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--steps", type=float, default=300_000, help="environment steps per member")
    parser.add_argument("--gymnasium", action="store_true", help="use Gymnasium's CartPole")
    parser.add_argument("--limit", type=float, default=0.1, help="of the mean cost of a step")
    args = parser.parse_args()

    rl.use_cpu_cores()
    if args.gymnasium:
        env = rl.GymnasiumEnv(tempting_in_gymnasium, num_envs=32)
    else:
        env = Tempting(rl.GymnaxEnv("CartPole-v1"))
    make_runs = eqx.filter_jit(eqx.filter_vmap(lambda key: make_run(env, key, args.limit)))
    runs = make_runs(jr.split(jr.key(0), args.members))
    runs, history = rl.train(runs, args.steps, records=2, donate=True)
    for i in range(args.members):  # The last record is of the second half.
        score = history.episode_return[i, -1]
        print(f"member {i}: return {score:.1f}, cost {history.metrics['cost'][i, -1]:.3f}")
