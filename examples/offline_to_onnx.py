"""From a Minari dataset to an ONNX file. It needs `pip install ".[minari,onnx]"`.

Without `--dataset` it first records one on Pendulum, half by a controller and half at random.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import minari
import numpy as np
import onnxruntime

import eqx_rl as rl

OWN_DATASET = "pendulum/half-random-v0"


def controller(obs, key):
    """Pumps energy into the pendulum, and holds it once it is near the top."""
    (cos, _, speed), angle = obs, jnp.arctan2(obs[1], obs[0])
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = jnp.where(cos > 0.85, -10 * angle - 2 * speed, -speed * energy)
    return jnp.clip(torque, -2, 2)[None]


def record(key):
    env, keys = rl.GymnaxEnv("Pendulum-v1"), jr.split(key)
    policies = controller, lambda obs, key: env.action_space.sample(key=key)
    steps = rl.stack(rl.rollout(x, env, steps=20_000, key=key)[0] for x, key in zip(policies, keys))
    return rl.to_minari(OWN_DATASET, steps, rl.GymnasiumEnv("Pendulum-v1"))


rl.use_cpu_cores()
rl.use_disk_cache()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", default=OWN_DATASET, help="the id of one on this machine")
parser.add_argument("--agent", choices=["bc", "iql", "td3_bc"], default="iql")
parser.add_argument("--members", type=int, default=2)
parser.add_argument("--updates", type=float, default=30_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default="policy.onnx")
args = parser.parse_args()
if min(args.members, args.updates) < 1 or args.out.suffix != ".onnx":
    parser.error("--members and --updates must be positive, and --out end in .onnx")

data_key, train_key, choice_key, test_key = jr.split(jr.key(args.seed), 4)
try:
    is_missing = args.dataset == OWN_DATASET and OWN_DATASET not in minari.list_local_datasets()
    dataset = record(data_key) if is_missing else minari.load_dataset(args.dataset)
    data, env = rl.from_minari(dataset), rl.GymnasiumEnv(dataset.recover_environment)
    preset = getattr(rl.presets, args.agent)
    runs = eqx.filter_vmap(lambda key: preset(env, data, key=key))(
        jr.split(train_key, args.members)
    )
except (FileNotFoundError, TypeError, ValueError) as error:
    parser.error(str(error))
print(f"{data.size:,} steps, with return {np.mean([x.rewards.sum() for x in dataset]):.1f}")

runs, _ = rl.train(runs, args.updates, donate=True)
scores = rl.evaluate(runs.agent, env, episodes=10, key=choice_key).mean(1)
rl.export(args.out, rl.member(runs.agent, jnp.nanargmax(scores)), env.observation_space)

returns = rl.evaluate(rl.load_policy(args.out), env, episodes=10, key=test_key)
print(f"{args.out} has return {returns.mean():.1f}")
session = onnxruntime.InferenceSession(args.out)
print("It takes", {x.name: x.shape for x in session.get_inputs()})
