"""Checks results on a GPU against the CPU's, and times populations beside hand-written loops.

It needs only `pip install -e ".[cuda]"`, and exits with an error unless every check passes.
"""

import argparse
import concurrent.futures
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import harness
from common.children import answer_of
from common.harness import Contender
from common.machine import cores, machine
from common.markdown_table import markdown_table
from contenders.ours import ALGORITHMS

from eqx_rl.backend._compile import _OPTIONS

OURS = functools.reduce(dict.__or__, _OPTIONS["gpu"])
# It lets independent kernels overlap. `train` should set it once this script has passed it.
OVERLAPPING = OURS | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
CHECKED = "dqn", "prioritized", "sac", "ppo", "pqn", "gru", "large_ppo"
# By workload: its title, and the sizes of its populations.
TIMED = {
    "dqn": ("DQN", (16, 1, 256, 4_096)),
    "ppo": ("PPO", (16, 1, 256, 4_096)),
    "large_ppo": ("PPO in 4,096 environments", (1,)),
    "gru": ("PPO with a GRU", (16, 1)),
    "sac": ("SAC", (16, 1, 256)),
}
REHEARSED = {"dqn": ("DQN", (2,)), "large_ppo": TIMED["large_ppo"], "gru": ("PPO with a GRU", (1,))}
PATH = harness.HERE / "results" / "gpu-check.md"
TOLERANCE = 0.01
ROUNDS, TURN_SECONDS = 3, 1.0


def outcome(name, options, forms, platform, deadline):
    """What `gpu/outcomes.py` saves, or a line that says why it failed."""
    settings = json.dumps({"name": name, "options": options, "forms": forms})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "gpu.outcomes", Path(folder) / "saved.npz", settings]
        environment = harness.environment() | ({"JAX_PLATFORMS": platform} if platform else {})
        if isinstance(failure := answer_of(command, environment, deadline - time.monotonic()), str):
            return failure
        with np.load(command[3]) as saved:
            return dict(saved)


def verdict(found, expected):
    """The error in the weights' change, relative to its size, and what is wrong, if anything."""
    if failure := next((x for x in (expected, found) if isinstance(x, str)), None):
        return "-", failure
    error = np.linalg.norm(found["change"] - expected["change"]) / np.linalg.norm(
        expected["change"]
    )
    faults = {
        "too large an error": not error < TOLERANCE,
        "other keys or counts": not np.array_equal(found["counts"], expected["counts"]),
        "two longer runs from one start differ": not found["repeats"],
    }
    return f"{error:.0e}", ", ".join(fault for fault, holds in faults.items() if holds)


def check(names, variants, jobs, deadline):
    """A table of each variant's errors, and a line for each that has not passed."""
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        expected, *results = [
            pool.map(lambda name, variant=variant: outcome(name, *variant, deadline), names)
            for variant in [({}, None, "cpu"), *variants.values()]
        ]
        expected, rows = list(expected), []
    for title, found in zip(variants, results):
        errors, faults = zip(*map(verdict, found, expected))
        faults = "; ".join(f"{name}: {fault}" for name, fault in zip(names, faults) if fault)
        rows.append([title, *errors, f"failed, {faults}" if faults else "passed"])
    table = markdown_table(["Options", *names, f"Below {TOLERANCE}, and repeatable"], rows)
    return table, [f"{row[0]} {row[-1]}" for row in rows if row[-1] != "passed"]


def contenders(algorithm, members, overlapping):
    """The hand-written loop gets the options of the first of ours."""
    work = {"algorithm": algorithm, "members": members}
    same = {"options": OURS} if machine()["platform"] == "gpu" else {}
    return [
        Contender("hand-written", "plain_jax.py", work | same),
        Contender("eqx_rl", "ours.py", work),
        *[Contender("overlapping", "ours.py", work | {"options": OVERLAPPING})] * overlapping,
    ]


def timings(algorithm, sizes, overlapping, jobs, deadline):
    """Rows of the table. All sizes compile side by side, and then take turns."""
    fields = [contenders(algorithm, n, overlapping and n == sizes[0]) for n in sizes]
    if (seconds := deadline - time.monotonic()) < 90:
        return [["", "out of time: raise --minutes", "", "", ""]]
    everyone, rows = [contender for field in fields for contender in field], []
    with harness.ready(
        everyone,
        seconds=TURN_SECONDS,
        jobs=jobs,
        timeout=(seconds - 45) / -(-len(everyone) // jobs),
    ) as entries:
        for done in range(ROUNDS):
            if not done or time.monotonic() + 2 * TURN_SECONDS * len(entries) < deadline:
                harness.race(entries, rounds=1)
    results = (entry.result for entry in entries)
    for members, field in zip(sizes, fields):
        hand, *own = (next(results) for _ in field)
        cells = [hand.failure or f"{1e6 * members * hand.cost:,.0f}"]
        for result in own:
            ratio = "" if result.failure or hand.failure else f" ({hand.over(result):.2f}x)"
            cells.append(result.failure or f"{1e6 * members * result.cost:,.0f}{ratio}")
        _, _, steps = ALGORITHMS[algorithm]
        rate = "" if own[0].failure else f"{steps / own[0].cost / 1e6:,.2f}"
        rows.append([*[f"{members:,}", *cells, ""][:4], rate])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=9.5, help="start nothing that would end after this")
    add("--jobs", type=int, default=cores(), help="how many programs compile at once")
    add("--rehearse", action="store_true", help="run a GPU's forms on the CPU, and save nothing")
    args = parser.parse_args()
    if min(args.minutes, args.jobs) <= 0:
        parser.error("--minutes and --jobs must be positive")
    deadline, timed = time.monotonic() + 60 * args.minutes, TIMED
    options = {"XLA's defaults": {}, "those of `train`": OURS}
    options["those, with overlapping kernels"] = OVERLAPPING
    variants = {title: (x, None, None) for title, x in options.items()}
    if args.rehearse:
        variants, timed = {"a GPU's forms, on the CPU": ({}, "gpu", "cpu")}, REHEARSED
    elif machine()["platform"] != "gpu":
        parser.error('JAX finds no GPU: `pip install -e ".[cuda]"`, or pass --rehearse')

    table, failures = check(CHECKED, variants, args.jobs, deadline)
    page = f"# Checks on a GPU\n\n{machine()['hardware']}, {machine()['versions']}.\n\n"
    page += f"The error in the change of the weights, against the CPU's:\n\n{table}\n"
    columns = ["Members", "Hand-written, µs", "eqx_rl, µs (speed-up)", "With overlapping kernels"]
    columns.append("eqx_rl, million steps a second")

    def write(text):  # At once, so that a job that is cut short keeps what it has.
        print(text, flush=True)
        if not args.rehearse:
            with PATH.open("w" if text is page else "a", encoding="utf-8") as file:
                file.write(text)

    write(page)
    for algorithm, (title, sizes) in timed.items():
        rows = timings(algorithm, sizes, not args.rehearse, args.jobs, deadline)
        write(f"\nAn iteration of {title}:\n\n{markdown_table(columns, rows)}\n")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
