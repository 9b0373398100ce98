"""Reruns the benchmarks that papers use, and writes their results beside the published figures.

Each seed is saved as it ends. On a CPU it has a process and a core of its own, and on a GPU the
seeds of a task are one population.
"""

import argparse
import json
import os
import queue
import sys
from pathlib import Path

from common import harness
from common.children import answer_of, as_they_end
from common.machine import cores, machine
from common.peers import SBX, Unavailable
from literature.suites import SUITES

CELLS = {
    f"{name}.{agent}.{task}": {"suite": name, "agent": agent, "task": task}
    for name, suite in SUITES.items()
    for agent in suite.agents
    for task in suite.tasks_of(agent)
}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"the beginnings of any of: {', '.join(CELLS)}")
    add("--seeds", type=int, default=3, help="how many")
    add("--jobs", type=int, default=cores(), help="how many processes run at once")
    add("--out", type=Path, default=harness.HERE / "results", help="a folder")
    add("--missing", action="store_true", help="skip the seeds that have a saved result")
    add("--redraw", action="store_true", help="run nothing, and write the page of what is saved")
    args = parser.parse_args()
    if unknown := [x for x in args.names if not any(cell.startswith(x) for cell in CELLS)]:
        parser.error(f"nothing begins with {unknown}; see --help")
    if args.seeds < 1 or not 1 <= args.jobs <= cores():
        parser.error(f"--seeds must be positive, and --jobs from 1 to {cores()}")
    return args


def run(name, seeds, free_cores):
    """Each seed's curves, by its number, or a line that says why there are none."""
    cell, core = CELLS[name], free_cores.get()
    is_peer = SUITES[cell["suite"]].agents[cell["agent"]].peer
    module = "literature.sbx_curves" if is_peer else "literature.curves"
    try:
        command = [SBX.python() if is_peer else sys.executable, "-m", module]
        if machine()["platform"] == "cpu" and sys.platform == "linux":
            command = ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core]), *command]
        command.append(json.dumps(cell | {"seeds": seeds}))
        environment = harness.environment() | {"JAX_NUM_CPU_DEVICES": "1"}
        found = answer_of(command, environment)
    except Unavailable as error:
        return str(error)
    finally:
        free_cores.put(core)
    if isinstance(found, str):
        return found
    facts = {"machine": found["machine"], "members": len(seeds)}
    return {str(seed): curve | facts for seed, curve in zip(seeds, found["curves"])}


def saved_in(folder):
    """For each cell's name, each seed's curves."""
    saved = {name: {} for name in CELLS}
    for path in sorted(folder.glob("*.json")):
        name, seed = path.stem.rsplit(".", 1)
        saved.get(name, {})[int(seed)] = json.loads(path.read_text())
    return saved


def main(args):
    folder, work, failures = args.out / "published", [], []
    folder.mkdir(parents=True, exist_ok=True)
    for name, done in {}.items() if args.redraw else saved_in(folder).items():
        seeds = [x for x in range(args.seeds) if not (args.missing and x in done)]
        if seeds and name.startswith(tuple(args.names or [""])):
            together = machine()["platform"] == "gpu"
            work += [(name, seeds)] if together else [(name, [seed]) for seed in seeds]
    free_cores = queue.Queue()
    for core in range(args.jobs):
        free_cores.put(core)
    for (name, _), result in as_they_end(lambda x: run(*x, free_cores), work, args.jobs):
        if isinstance(result, str):
            failures.append(f"{name} failed: {result}")
            continue
        for seed, curves in result.items():
            (folder / f"{name}.{seed}.json").write_text(json.dumps(curves) + "\n")
            print(f"{name}, seed {seed}: {curves['evaluation'][-1]:,}", flush=True)
    from literature.page import write_page  # Only now, since it starts JAX.

    print(f"Wrote {write_page(saved_in(folder), args.out)}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(parse())
