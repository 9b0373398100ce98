"""What `rollout` adds to raw brax, what resets cost, and the memory that a gradient takes."""

import argparse

from common.harness import Contender, compare
from common.machine import print_machine

PARTS = ["rollout", "gradients"]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=9)
args = parser.parse_args()


def gradients(task, horizon, remat):
    import equinox as eqx
    import jax
    import jax.random as jr
    import optax

    import eqx_rl as rl

    env = rl.BraxEnv(task, backend="spring")
    actor = rl.DeterministicActor(
        env.observation_space, env.action_space, hidden=(64, 64), key=jr.key(0)
    )

    def total(weights):
        def play(key):
            policy = eqx.combine(weights, actor)
            return rl.rollout(policy, env, steps=horizon, key=key, remat=remat)[0].reward.sum()

        return jax.vmap(play)(jr.split(jr.key(1), 16)).mean()

    weights = eqx.filter(actor, eqx.is_inexact_array)
    compiled = jax.jit(jax.grad(total)).lower(weights).compile()
    memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
    norm = optax.tree.norm(compiled(weights))
    print(f"| {task} | {horizon} | {remat} | {memory:,.1f} | {norm:.4g} |", flush=True)


print_machine()
if "rollout" in args.parts:
    for task, steps in [("ant", 100), ("reacher", 500)]:
        work = {"task": task, "steps": steps}
        contenders = [
            Contender(f"{task}: `scan` over raw brax, no resets", "brax_rollout.py", work),
            Contender("`rollout`", "brax_rollout.py", work | {"max_steps": 1_000}),
            Contender(
                "`rollout`, a reset at each step", "brax_rollout.py", work | {"max_steps": 1}
            ),
        ]
        compare(contenders, rounds=args.rounds, unit="step")
if "gradients" in args.parts:
    print("\n| Task | Horizon | `remat` | Working memory, MiB | Norm |\n|---|---|---|---|---|")
    for horizon, remat in [(50, True), (500, True), (500, False)]:
        gradients("reacher", horizon, remat)
    gradients("ant", 10, True)
