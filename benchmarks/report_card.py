"""Trains every general preset at its defaults on many tasks, and writes the manual's report card.

Each cell runs in a process of its own and is saved as it ends. The page has all that are saved,
from this call or from others. All of it takes two cores about 14 hours, most of that for
Stable-Baselines3, XQC and MR.Q.
"""

import argparse
import dataclasses
import fnmatch
import json
import os
import sys
import time
from pathlib import Path

from card.catalogue import Cell, cells
from card.page import page
from common.children import answer_of, as_they_end
from common.machine import SHARING, cores
from common.peers import BASELINES, Unavailable
from common.serving import answer

HERE = Path(__file__).parent


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="such as 'ours.ppo.*', 'peer.*.Acrobot-v1.*' or 'units.*'")
    add("--quick", action="store_true", help="only small JAX tasks, without XQC, MR.Q and the peer")
    add("--missing", action="store_true", help="skip the cells that have a saved result")
    add("--redraw", action="store_true", help="run nothing, and write the page of what is saved")
    add("--jobs", type=int, default=cores(), help="how many cells run at once")
    add("--out", type=Path, default=HERE / "results" / "report-card.json", help="the results")
    add("--page", type=Path, default=HERE.parent / "docs" / "report-card.md")
    add("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for pattern in args.patterns:
        if not fnmatch.filter([cell.name for cell in cells()], pattern):
            parser.error(f"no cell matches {pattern!r}; a name is kind.preset.task, as in --help")
    if args.jobs < 1:
        parser.error("--jobs must be positive")
    return args


def chosen(args, saved):
    for cell in () if args.redraw else cells():
        matches = any(fnmatch.fnmatch(cell.name, pattern) for pattern in args.patterns or "*")
        is_done = args.missing and cell.name in saved
        if matches and not is_done and (cell.is_quick or not args.quick):
            yield cell


def run_here(cell):
    from card import ours  # It imports JAX, which the parent has no use for.

    answer(**(ours.returns_in_units if cell.kind == "units" else ours.returns)(cell))


def run_in_child(cell):
    """The cell's record, or a line that says why there is none."""
    command, began = [sys.executable, __file__, "--child"], time.perf_counter()
    if cell.kind == "peer":
        try:
            command = [BASELINES.python(), "-m", "card.baselines"]
        except Unavailable as error:
            return str(error)
    environment = os.environ | SHARING | {"PYTHONPATH": str(HERE)}
    record = answer_of([*command, json.dumps(dataclasses.asdict(cell))], environment)
    if isinstance(record, str):
        return record
    return record | {"seconds": round(time.perf_counter() - began)}


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def main(args):
    failed = []
    for cell, record in as_they_end(run_in_child, list(chosen(args, load(args.out))), args.jobs):
        print(f"{cell.name}: {record}", flush=True)
        if isinstance(record, str):
            failed.append(cell.name)
            continue
        saved = load(args.out) | {cell.name: record}
        lines = [f"{json.dumps(name)}: {json.dumps(saved[name])}" for name in sorted(saved)]
        args.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    args.page.write_text(page(load(args.out)))
    print(f"Wrote {args.page}")
    if failed:
        sys.exit(f"These failed: {' '.join(failed)}")


if __name__ == "__main__":
    arguments = parse()
    run_here(Cell(**json.loads(arguments.child))) if arguments.child else main(arguments)
