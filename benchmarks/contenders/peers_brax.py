"""brax's trainers, with the sizes and rates of our presets."""

import functools
import tempfile

import jax
from brax import envs
from brax.training.agents.apg import networks as apg_networks, train as apg
from brax.training.agents.ppo import networks as ppo_networks, train as ppo

HIDDEN = (64, 64)
SHARED = {"normalize_observations": True, "deterministic_eval": True, "num_eval_envs": 32}


def train_ppo(steps, **settings):
    sizes = {"policy_hidden_layer_sizes": HIDDEN, "value_hidden_layer_sizes": HIDDEN}
    return ppo.train(
        num_timesteps=steps,
        network_factory=functools.partial(ppo_networks.make_ppo_networks, **sizes),
        num_envs=32,
        unroll_length=32,
        num_minibatches=8,
        batch_size=4,
        num_updates_per_batch=4,
        learning_rate=3e-4,
        entropy_cost=0.01,
        discounting=0.99,
        clipping_epsilon=0.2,
        max_grad_norm=0.5,
        **settings,
    )


def train_apg(steps, **settings):
    return apg.train(
        policy_updates=steps // 400,
        network_factory=functools.partial(
            apg_networks.make_apg_networks, hidden_layer_sizes=HIDDEN
        ),
        num_envs=4,
        horizon_length=100,
        learning_rate=1e-3,
        max_gradient_norm=1.0,
        **settings,
    )


with tempfile.TemporaryDirectory() as cache:  # Otherwise each seed compiles anew.
    jax.config.update("jax_compilation_cache_dir", cache)
    for train, task, length, steps in [
        (train_ppo, "inverted_pendulum", 1_000, 400_000),
        (train_ppo, "reacher", 100, 500_000),
        (train_apg, "reacher", 100, 60_000),
    ]:
        for seed in range(2):
            backend = "spring" if task == "reacher" else "generalized"
            env = envs.get_environment(task, backend=backend)
            *_, metrics = train(steps, environment=env, episode_length=length, seed=seed, **SHARED)
            score = metrics["eval/episode_reward"]
            print(
                f"{train.__name__}, {task}, {steps:,} steps, seed {seed}: {score:.4g}", flush=True
            )
