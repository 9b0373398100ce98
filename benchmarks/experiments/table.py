"""The saved results of the experiments as Markdown."""

import jax.random as jr
from common.markdown_table import markdown_table

import eqx_rl as rl

from .catalogue import EXPERIMENTS
from .protocols import EPISODES
from .published import PUBLISHED
from .spelling import every_seed, number
from .tasks import describe

COLUMNS = [
    "Agent",
    "Task",
    "Steps",
    "Interquartile mean (95% interval)",
    "Every seed",
    "Notes",
    "Published",
    "Defaults of",
    "Device and wall time",
]
METHOD = (
    f"A seed's score is its mean return over {EPISODES} greedy episodes, unless noted. "
    "An interval is a percentile bootstrap over the seeds, and with fewer than about 10 it is too "
    "narrow. Settings are the presets' defaults in the release named, except where marked. "
    "The Zoo's tasks are Gym's, "
    "and ours are gymnax's versions of them. Wall times include compilation."
)


def table(saved):
    """`saved` has what each experiment's file holds, by name."""
    rows = [row for name in EXPERIMENTS if name in saved for row in rows_of(name, saved[name])]
    machines = (record["machine"] for record in saved.values() if "machine" in record)
    used = sorted({"{hardware}, with {versions}".format(**machine) for machine in machines})
    parts = [
        "# Learning results",
        "`benchmarks/learning.py` writes this page. "
        "See the [notes](../../docs/benchmarks.md#learning).",
        f"Measured on {'; '.join(used)}." * bool(used),
        markdown_table(COLUMNS, rows),
        METHOD,
    ]
    if missing := [name for name in EXPERIMENTS if name not in saved]:
        parts.append(f"Not run: {', '.join(missing)}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def rows_of(name, record):
    what = [EXPERIMENTS[name].agent, describe(EXPERIMENTS[name].task)]
    for row in record.get("rows", []):
        is_last, scores = row is record["rows"][-1], row["scores"]
        device = record["machine"]["hardware"] + f", {record['seconds']:,.0f} s" * is_last
        yield [
            *what,
            f"{row['steps']:,}" if row["steps"] else "",
            summary(scores),
            every_seed(scores),
            row["note"],
            PUBLISHED.get(name, "") * is_last,
            record["release"] * is_last,
            device + f", with up to {record['jobs']} at once" * (is_last and record["jobs"] > 1),
        ]
    if "failure" in record:
        yield [*what, "", "", "", f"the latest run failed: {record['failure']}", "", "", ""]


def summary(scores):
    middle = number(rl.interquartile_mean(scores))
    if len(scores) == 1:
        return middle
    low, high = rl.bootstrap_interval(scores, key=jr.key(0))
    return f"{middle} ({number(low)} to {number(high)})"
