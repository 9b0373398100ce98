"""PBT beside a fixed population, from the same poor learning rates, keys and steps."""

import argparse
import functools

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Catch-bsuite")
parser.add_argument("--rates", type=float, nargs=2, default=(1e-6, 1e-5), help="their range")
parser.add_argument("--every", type=float, default=2_000, help="steps between rounds")
parser.add_argument("--repeats", type=int, default=8)
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--steps", type=float, default=40_000)
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()

rl.use_cpu_cores()
env = rl.GymnaxEnv(args.env)
run_key, pbt_key, choice_key, test_key = jr.split(jr.key(args.seed), 4)
shape = args.repeats, args.members


@eqx.filter_jit
@eqx.filter_vmap
@eqx.filter_vmap
def make(key, learning_rate):
    return rl.presets.dqn(env, learning_rate=learning_rate, capacity=20_000, key=key)


def best_members(pbt):
    """Each repeat's best member is chosen on some episodes, and then scored on others."""
    rates = jnp.broadcast_to(jnp.geomspace(*args.rates, args.members), shape)
    runs = make(jr.split(run_key, shape), rates)
    runs, _ = rl.train(runs, args.steps, progress=False, records=1, pbt=pbt)
    choice, test = (
        np.asarray(rl.evaluate(runs.agent, env, episodes=32, key=key)).mean(-1)
        for key in (choice_key, test_key)
    )
    best = np.arange(args.repeats), choice.argmax(1)
    return test[best], np.asarray(runs.agent.learning_rate)[best]


pbt = functools.partial(
    rl.PBT, {"agent.learning_rate": (1e-6, 1e-2)}, every_steps=args.every, key=pbt_key
)
contenders = {
    "fixed": None,
    "PBT": pbt(),
    "`resample=0`": pbt(resample=0),
    "`resample=0, factors=(0.5, 2)`": pbt(resample=0, factors=(0.5, 2)),
}
results = {name: best_members(pbt) for name, pbt in contenders.items()}
print("| | Best member's return in each repeat | Mean | Repeats won | Its median rate |")
print("|---|---|---|---|---|")
for name, (scores, rates) in results.items():
    wins = "" if name == "fixed" else f"{(scores > results['fixed'][0]).sum()} of {args.repeats}"
    listed = ", ".join(f"{score:.3g}" for score in scores)
    print(f"| {name} | {listed} | {scores.mean():.3g} | {wins} | {np.median(rates):.1e} |")
