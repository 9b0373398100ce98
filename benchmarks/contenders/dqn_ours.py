"""The DQN workload through `rl.train`."""

import equinox as eqx
import jax.random as jr
from harness import serve

import eqx_rl as rl


def population(members, capacity):
    env = rl.GymnaxEnv("CartPole-v1")

    @eqx.filter_jit
    @eqx.filter_vmap
    def make(key):
        net_key, run_key = jr.split(key)
        network = rl.QNetwork(env.observation_space, env.action_space, hidden=(64, 64), key=net_key)
        buffer = rl.ReplayBuffer(rl.example_transition(env), capacity, num_envs=8)
        agent = rl.DQN(network, epsilon=0.1)
        return rl.OffPolicyRun(agent, env, buffer, batch_size=64, warmup_steps=64, key=run_key)

    return make(jr.split(jr.key(0), members))


def setup(members, capacity, iterations, fill=False):
    rl.use_cpu_cores()
    runs = population(members, capacity)
    if fill:  # Draws from a full buffer miss the cache; those from a nearly empty one do not.
        runs = eqx.tree_at(lambda run: run.buffer._ring.size, runs, runs.buffer.size + capacity)

    def work():
        nonlocal runs
        runs, _ = rl.train(runs, 8 * iterations, progress=False, donate=True, records=1)
        return members * iterations

    return work


if __name__ == "__main__":
    serve(setup)
