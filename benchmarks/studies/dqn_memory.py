"""The peak memory of `train(..., donate=True)` on a CPU, against the size of the run's arrays."""

import subprocess
import sys

import jax
from common.serving import peak_resident_bytes
from contenders.ours import population

import eqx_rl as rl


def measure(capacity):
    rl.use_cpu_cores()
    runs = population("dqn", 16, capacity=capacity)
    own = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(runs))
    for _ in range(2):
        runs, _ = rl.train(runs, 8_000, progress=False, donate=True)
    print(own, peak_resident_bytes())


def in_new_process(capacity):
    output = subprocess.check_output(
        [sys.executable, "-m", __spec__.name, str(capacity)], text=True
    )
    return [int(word) / 2**20 for word in output.split()]


if len(sys.argv) > 1:
    measure(int(sys.argv[1]))
else:
    _, baseline = in_new_process(1_000)
    print(f"Baseline, the same program with 1,000 slots: {baseline:.0f} MiB")
    for capacity in (1_000_000, 5_000_000):
        own, peak = in_new_process(capacity)
        ratio = (peak - baseline) / own
        print(f"{capacity:,} slots: arrays {own:.0f} MiB, peak {peak:.0f} MiB, ratio {ratio:.2f}")
