"""The SAC workload through `rl.train`."""

import equinox as eqx
import jax.random as jr
from harness import serve

import eqx_rl as rl


def make(env, key, actor_period):
    spaces, (actor_key, critic_key, run_key) = (
        (env.observation_space, env.action_space),
        jr.split(key, 3),
    )
    actor, critics = (
        rl.GaussianActor(*spaces, key=actor_key),
        rl.CriticEnsemble(*spaces, key=critic_key),
    )
    agent = rl.SAC(actor, critics, actor_period=actor_period)
    buffer = rl.ReplayBuffer(rl.example_transition(env), 100_000)
    run = rl.OffPolicyRun if isinstance(env, rl.AbstractEnv) else rl.GymnasiumRun
    return run(agent, env, buffer, batch_size=256, warmup_steps=1, key=run_key)


def setup(members, iterations, actor_period=1):
    """`members=None` is one agent on Gymnasium's Pendulum."""
    if members is None:
        runs = make(rl.GymnasiumEnv("Pendulum-v1"), jr.key(0), actor_period)
    else:
        rl.use_cpu_cores()
        env = rl.GymnaxEnv("Pendulum-v1")
        runs = eqx.filter_vmap(lambda key: make(env, key, actor_period))(
            jr.split(jr.key(0), members)
        )

    def work():
        nonlocal runs
        runs, _ = rl.train(runs, iterations, progress=False, donate=True, records=1)
        return (members or 1) * iterations

    return work


if __name__ == "__main__":
    serve(setup)
