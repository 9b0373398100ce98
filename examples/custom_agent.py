"""A new agent from public names alone, trained as a population: Munchausen DQN.

It adds the log-policy to the reward and bootstraps from a soft maximum (Vieillard et al., 2020).
"""

import argparse
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl


class Info(NamedTuple):
    priorities: jax.Array
    loss: jax.Array


class Munchausen(rl.AbstractReplayAgent):
    learner: rl.Learner
    target: rl.Target
    gamma: jax.Array
    temperature: jax.Array
    alpha: jax.Array
    window: int = eqx.field(static=True)

    def __init__(self, network, *, learning_rate=3e-3, gamma=0.99, temperature=0.03, alpha=0.9):
        self.learner = rl.Learner(network, learning_rate=learning_rate)
        self.target = rl.Target(network, period=50)
        self.gamma = jnp.array(gamma, float)
        self.temperature = jnp.array(temperature, float)
        self.alpha = jnp.array(alpha, float)
        self.window = 3

    @property
    def population_shape(self):
        return self.gamma.shape

    def step(self, obs, memory, *, key, explore=True):
        return rl.epsilon_greedy(self.learner.model(obs), 0.1 * explore, key=key), None, None

    def soft_value(self, obs):
        return self.temperature * jax.nn.logsumexp(self.target.model(obs) / self.temperature)

    def sample_loss(self, network, steps, mask):
        obs, action, ahead = steps.obs[0], steps.action[0], rl.n_step(steps, self.gamma, mask)
        bonus = self.alpha * jnp.maximum(self.target.model(obs)[action] - self.soft_value(obs), -1)
        goal = rl.td_target(ahead.reward + bonus, ahead.discount, self.soft_value(ahead.next_obs))
        return rl.td_loss(network(obs)[action], goal)

    def update(self, batch, *, key):
        def loss(network):
            losses = jax.vmap(lambda *x: self.sample_loss(network, *x))(batch.items, batch.mask)
            total = jnp.mean(batch.weights * losses)
            return total, Info(losses, total)

        learner, info = self.learner.step(loss)
        new = learner, self.target.track(learner.model)
        return eqx.tree_at(lambda agent: (agent.learner, agent.target), self, new), info


@eqx.filter_jit
@eqx.filter_vmap
def make_runs(key):
    env, (net_key, run_key) = rl.GymnaxEnv("CartPole-v1"), jr.split(key)
    network = rl.QNetwork(env.observation_space, env.action_space, hidden=(64, 64), key=net_key)
    buffer = rl.ReplayBuffer(rl.example_transition(env), 50_000, num_envs=8)
    agent = Munchausen(network)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=64, warmup_steps=1_000, key=run_key)


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--steps", type=float, default=50_000, help="environment steps per member")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="save here, and resume from here")
    args = parser.parse_args()

    rl.use_cpu_cores()
    checkpoints = rl.Checkpoints(args.checkpoints) if args.checkpoints else None
    runs = make_runs(jr.split(jr.key(0), args.members))
    runs, _ = rl.train(runs, args.steps, donate=True, checkpoints=checkpoints)
    returns = rl.evaluate(runs.agent, runs.env, episodes=32, key=jr.key(1), env_per_member=True)
    for i, score in enumerate(returns.mean(1)):
        print(f"member {i}: return {score:.1f}")
