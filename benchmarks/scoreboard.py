"""Sets up the peers, runs every workload beside them, and writes one table and one figure.

Results are saved after each workload, and those of workloads that are not named are kept.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

from board import record
from board.figure import draw
from board.table import table
from board.workloads import workloads
from common import harness
from common.machine import machine


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="the workloads to measure; by default all")
    add("--list", action="store_true", help="print this machine's workloads")
    add("--redraw", action="store_true", help="measure nothing, and write from the saved results")
    add("--out", type=Path, help="a folder; by default results, or a temporary one with --quick")
    add("--rounds", type=int, default=7)
    add("--seconds", type=float, default=1.0, help="the length of one turn")
    add("--jobs", type=int, default=1, help="how many contenders start and compile at once")
    add("--timeout", type=float, default=900, help="the seconds that a contender has to answer")
    add("--slow", action="store_true", help="also solve with SB3's DQN and unsharded rejax's")
    add("--quick", action="store_true", help="only show that everything runs")
    args = parser.parse_args()
    if min(args.rounds, args.seconds, args.jobs, args.timeout) <= 0:
        parser.error("--rounds, --seconds, --jobs and --timeout must be positive")
    if args.quick:
        args.rounds, args.seconds = 2, 0.1
        args.out = args.out or Path(tempfile.mkdtemp())
    args.out = args.out or harness.HERE / "results"
    known = workloads(quick=args.quick, slow=args.slow)
    if args.list:
        parser.exit(message="".join(f"{name}: {w.title}\n" for name, w in known.items()))
    if unknown := set(args.names) - set(known):
        parser.error(f"no workload {sorted(unknown)}; this machine has {', '.join(known)}")
    return args, known


def batches(chosen, jobs):
    """Groups of workloads whose contenders start together: as many as `jobs` has room for."""
    batch = {}
    for name, workload in chosen.items():
        if batch and sum(len(w.field) for w in [*batch.values(), workload]) > jobs:
            yield batch
            batch = {}
        batch[name] = workload
    if batch:
        yield batch


def measure(batch, args):
    """Yields each workload's name and record."""
    contenders = [contender for workload in batch.values() for _, contender in workload.field]
    options = {"seconds": args.seconds, "jobs": args.jobs, "timeout": args.timeout}
    with harness.ready(contenders, **options) as entries:
        waiting = iter(entries)
        for name, workload in batch.items():
            own, results = list(itertools.islice(waiting, len(workload.field))), {}
            harness.race(own, rounds=args.rounds)
            for (role, _), entry in zip(workload.field, own):
                results.setdefault(role, []).append(entry.result)
                entry.stop()
            facts = workload.title, workload.unit, workload.per, workload.flops, machine()
            yield name, record.Record(*facts, args.jobs > 1 and not workload.cold, results)


def write(stem, records, order):
    records = {name: records[name] for name in order if name in records} | records
    record.save(stem.with_suffix(".json"), records)
    stem.with_suffix(".md").write_text(table([*records.values()]), encoding="utf-8")
    draw([*records.values()], stem.with_suffix(".png"))


def main():
    args, known = parse()
    args.out.mkdir(parents=True, exist_ok=True)
    stem = args.out / f"scoreboard-{machine()['platform']}"
    records, began = record.load(stem.with_suffix(".json")), time.perf_counter()
    if args.redraw:
        if not records:
            sys.exit(f"There is no {stem}.json to draw.")
        return write(stem, records, known)
    chosen = {name: known[name] for name in args.names or known}
    for batch in batches(chosen, args.jobs):
        for name, records[name] in measure(batch, args):
            write(stem, records, known)
            print(f"{name} is done, after {time.perf_counter() - began:.0f} s", flush=True)
    print(f"\n{stem.with_suffix('.md').read_text('utf-8')}\nWrote {stem}.md, .png and .json")
    if failed := [name for name in chosen if records[name].ours.failure and not args.quick]:
        sys.exit(f"eqx_rl itself has no result in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
