"""Your own network, loss and loop from the library's parts: Expected SARSA with a log-cosh loss."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import eqx_rl as rl

rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=float, default=100_000, help="environment steps")
args = parser.parse_args()
if args.steps < 40:
    parser.error("--steps must be at least 40")
updates = int(args.steps) // 40  # In each of 10 rounds, with 4 steps to an update.


def loss(network, target, batch):
    def error(window, mask):
        ahead = rl.n_step(window, 0.99, mask)
        values = target(ahead.next_obs)
        expected = jnp.sum(jax.nn.softmax(values / 0.1) * values)
        goal = rl.td_target(ahead.reward, ahead.discount, expected)
        return network(window.obs[0])[window.action[0]] - goal

    errors = jax.vmap(error)(batch.items, batch.mask)
    return jnp.mean(batch.weights * optax.log_cosh(errors)), errors


def act(network, epsilon, obs, key):
    return rl.epsilon_greedy(network(obs), epsilon, key=key)


def step(state, key):
    (learner, target, buffer, carry), (act_key, sample_key) = state, jr.split(key)
    policy = eqx.Partial(act, learner.model, 0.1)
    transitions, carry = rl.rollout(policy, env, carry, steps=4, key=act_key)
    buffer = buffer.extend(transitions)
    batch = buffer.sample(64, key=sample_key, window=3)
    learner, errors = learner.step(loss, target.model, batch)
    buffer = buffer.update_priorities(batch.ids, errors)
    return (learner, target.track(learner.model), buffer, carry), None


env = rl.GymnaxEnv("CartPole-v1")
network = eqx.nn.MLP(4, 2, width_size=64, depth=2, key=jr.key(0))
buffer = rl.PrioritizedReplayBuffer(rl.example_transition(env), 50_000)
warmup, carry = rl.rollout(eqx.Partial(act, network, 1.0), env, steps=1_000, key=jr.key(1))
learner, target = rl.Learner(network, learning_rate=2e-3), rl.Target(network, period=100)
state = learner, target, buffer.extend(warmup), carry
for i, key in enumerate(jr.split(jr.key(2), 10), start=1):
    state, _ = eqx.filter_jit(rl.scan, donate="all")(step, state, updates, key=key)
    greedy = eqx.Partial(act, state[0].model, 0.0)
    returns = rl.evaluate(greedy, env, episodes=16, key=jr.key(3))
    print(f"{4 * updates * i:7,} steps: return {returns.mean():.0f}")
