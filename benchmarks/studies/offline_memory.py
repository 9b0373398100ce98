"""The peak memory of 64 members that learn from one dataset, against its size. For Linux."""

import subprocess
import sys
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from common.serving import peak_resident_bytes

import eqx_rl as rl

TASK = types.SimpleNamespace(
    observation_space=rl.Box(-1, 1, (17,)), action_space=rl.Box(-1, 1, (6,))
)


def dataset(size):
    def draw(*shape):
        return np.random.default_rng(0).random((size, *shape), np.float32)

    steps = rl.Transition(draw(17), draw(6), draw(), draw(17), draw() < 0.001, draw() > 0.999)
    return rl.ReplayBuffer(rl.example_transition(TASK), size).fill(steps)


def measure(size):
    rl.use_cpu_cores()
    data = jax.block_until_ready(dataset(size))
    Path("/proc/self/clear_refs").write_text("5")  # The peak so far has the NumPy arrays too.
    runs = eqx.filter_vmap(lambda key: rl.presets.iql(TASK, data, key=key))(jr.split(jr.key(0), 64))
    rl.train(runs, 10, records=2, progress=False)
    print(sum(x.nbytes for x in jax.tree.leaves(data)), peak_resident_bytes())


def in_new_process(size):
    output = subprocess.check_output([sys.executable, "-m", __spec__.name, str(size)], text=True)
    return [int(word) / 2**20 for word in output.split()]


if len(sys.argv) > 1:
    measure(int(sys.argv[1]))
else:
    (_, baseline), (own, peak) = in_new_process(2_000), in_new_process(1_000_000)
    print(f"Baseline, the same program with 2,000 steps: {baseline:.0f} MiB")
    print(f"Data {own:.0f} MiB, peak {peak:.0f} MiB, ratio {(peak - baseline) / own:.2f}")
