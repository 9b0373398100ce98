"""Reruns the learning results of the presets, and writes a table with the score of every seed.

Each experiment runs in a process of its own and is saved as it ends. The table has all that are
saved, from this call or from others.
"""

import argparse
import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

import jax
from common.children import answer_of, as_they_end
from common.machine import SHARING, describe
from common.serving import answer
from experiments.catalogue import EXPERIMENTS, LONG
from experiments.table import table

import eqx_rl as rl


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"by default all of: {', '.join(EXPERIMENTS)}")
    add("--out", type=Path, default=Path(__file__).parent / "results", help="a folder")
    add("--jobs", type=int, default=1, help="how many run at once")
    add("--timeout", type=float, help="the seconds after which an experiment is given up")
    add("--missing", action="store_true", help="skip those that have a saved result")
    add("--redraw", action="store_true", help="run nothing, and write the table of what is saved")
    add("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(EXPERIMENTS):
        parser.error(f"no experiment {sorted(unknown)}; see --help")
    if args.jobs < 1:
        parser.error("--jobs must be positive")
    return args


def run_here(name):
    rl.use_cpu_cores()
    began = time.perf_counter()
    rows = EXPERIMENTS[name].run()
    seconds = time.perf_counter() - began
    answer(rows=rows, seconds=seconds, machine=describe(), release=version("eqx-rl"))


def run_in_child(name, args):
    """The experiment's record, or one that only has its `failure`."""
    command = [sys.executable, __file__, "--child", name]
    found = answer_of(command, os.environ | SHARING, args.timeout)
    return {"failure": found} if isinstance(found, str) else found | {"jobs": args.jobs}


def main(args):
    jax.config.update("jax_platforms", "cpu")  # The table needs no share of a GPU.
    folder, page = args.out / "learning-results", args.out / "learning-results.md"
    folder.mkdir(parents=True, exist_ok=True)
    saved = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    names = [] if args.redraw else list(dict.fromkeys(args.names or EXPERIMENTS))
    names = [name for name in names if not (args.missing and "rows" in saved.get(name, {}))]
    names.sort(key=lambda name: LONG.index(name) if name in LONG else len(LONG))
    for name, record in as_they_end(lambda name: run_in_child(name, args), names, args.jobs):
        # A failure is noted beside an earlier result, which it does not erase.
        saved[name] = saved.get(name, {}) | record if "failure" in record else record
        (folder / f"{name}.json").write_text(json.dumps(saved[name], indent=1) + "\n")
        page.write_text(table(saved))
        print(f"{name}:", record.get("failure") or f"{record['seconds']:.0f} s", flush=True)
    page.write_text(table(saved))
    print(f"\n{page.read_text()}\nWrote {page}")
    if failed := [name for name in names if "failure" in saved[name]]:
        sys.exit(f"These failed: {' '.join(failed)}")


if __name__ == "__main__":
    arguments = parse()
    run_here(arguments.child) if arguments.child else main(arguments)
