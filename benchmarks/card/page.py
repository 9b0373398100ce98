"""The report card as a page of the manual."""

import math
import statistics

from common.markdown_table import markdown_table

from .catalogue import (
    AGENTS,
    CURIOUS,
    IN_OTHER_UNITS,
    SEEDS,
    TASKS,
    UNITS,
    Cell,
    cells,
    peer_plays,
    plays,
)

NOT_MEASURED = "not run"
INTRODUCTION = f"""\
# Report card

What each general preset learns at its defaults, with one setting for all tasks.
`benchmarks/report_card.py` writes this page.

A score runs from 0, for random play, to 1, for the task's reference, and is kept within those.
It is that of the median of {SEEDS} seeds. A seed's return is its mean over greedy episodes at
the end of training: 128 in JAX, and 16 on Gymnasium. No seed here was used in tuning, and a
star marks the tasks that were set aside from it. Two of those are less of a fair test, since a low
score on them prompted a change that was then tuned elsewhere: Knapsack the scoring of each action
from its own row, and Reacher the settings of PPO's noise.

The same seeds need not give the same returns on another machine. On PointRobot, Reacher and
Breakout, four seeds fix a score only roughly. Twelve of TD3 on PointRobot range from 0.35 to 3.5,
and its score there moves by up to 0.4 between runs. Eight of PPO on Breakout range from
14.5 to 27."""
UNITS_METHOD = """\
"Observations" shifts each entry and multiplies it by a factor of its own, from 0.004 to 700.
"Actions" adds 5 to an action and multiplies it by 2,000. Offline presets learn from 20,000 steps
of random play, and their steps are updates. All columns have the same seeds, which follow each
score as returns in the task's usual units. Other units round differently, so where learning is
unsteady, as Bootstrapped DQN's is here, columns differ as seeds do."""
CURIOSITY_NOTE = """\
The same presets, steps and seeds with [`curiosity=True`](guides/exploration.md), which none of
these tasks needs. Its settings were tuned on DeepSea and navix, and on CartPole, Acrobot,
the two MountainCars, FourRooms and Pendulum, with other seeds."""
TASKS_NOTE = """\
The zoo is Stable-Baselines3's, whose settings are tuned for each task. "Our best" is the most
that a tuned agent of ours had reached when the task was added. Shop, Heating and Docking are
small tasks in their own units, in `benchmarks/card/everyday.py`. Stable-Baselines3 has its
defaults and one environment, and plays Gymnasium's form of a task. It does not use Taxi's mask
of legal actions, as we do."""
SEEDS_NOTE = f"""\
Stable-Baselines3 trains one seed at a time, for up to half an hour each. "1 of {SEEDS}" marks a
score that rests on fewer seeds than ours, and is a rough guide only."""


def score(task, returns):
    """A seed that has diverged has a return of NaN, and counts as the worst."""
    low, high = TASKS[task].random, TASKS[task].reference
    median = statistics.median(-math.inf if math.isnan(x) else x for x in returns)
    return min(max((median - low) / (high - low), 0), 1)


def page(saved):
    """`saved` has the record of each cell that was measured, by its name."""
    returns = {}
    for cell in cells():
        if cell.name in saved:
            all_seeds = Cell(cell.kind, cell.agent, cell.task)
            returns.setdefault(all_seeds, []).extend(saved[cell.name]["returns"])
    scores = {x: score(x.task, found) for x, found in returns.items() if x.kind != "units"}
    sections = [
        INTRODUCTION,
        "## Scores",
        _scores(scores),
        "## The same task in other units",
        UNITS_METHOD,
        _units(returns),
        "## With curiosity",
        CURIOSITY_NOTE,
        _curiosity(returns, scores),
        "## Every seed",
        SEEDS_NOTE,
        _seeds(returns, scores),
        "## The tasks",
        TASKS_NOTE,
        _tasks(),
    ]
    return "\n\n".join(sections) + "\n"


def _label(task):
    return task + " \\*" * TASKS[task].is_set_aside


def _listed(returns):
    return ", ".join(f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}" for x in returns)


def _share(measured, wanted):
    return f" ({measured} of {wanted})" if measured < wanted else ""


def _scores(scores):
    def entry(agent, task):
        if not plays(agent, task):
            return ""
        found = scores.get(Cell("ours", agent, task))
        return NOT_MEASURED if found is None else f"{found:.2f}"

    def mean(agent, tasks):
        own = [Cell("ours", agent, task) for task in tasks if plays(agent, task)]
        measured = [scores[cell] for cell in own if cell in scores]
        if not measured:
            return NOT_MEASURED
        return f"**{statistics.mean(measured):.2f}**{_share(len(measured), len(own))}"

    rows = [[_label(task), *(entry(agent, task) for agent in AGENTS)] for task in TASKS]
    set_aside = [name for name, task in TASKS.items() if task.is_set_aside]
    for title, tasks in ("Mean", TASKS), ("Mean of those set aside", set_aside):
        rows.append([title, *(mean(agent, tasks) for agent in AGENTS)])
    return markdown_table(["Task", *(f"`{agent}`" for agent in AGENTS)], rows)


def _units(returns):
    rows = []
    for agent, (task, steps) in IN_OTHER_UNITS.items():
        columns = returns.get(Cell("units", agent, task))
        entries = [f"**{score(task, x):.2f}** ({_listed(x)})" for x in columns or ()]
        entries += ["" if columns else NOT_MEASURED] * (len(UNITS) - len(entries))
        rows.append([f"`{agent}`", f"{task}, {steps:,} steps", *entries])
    return markdown_table(["Preset", "Task", *UNITS], rows)


def _curiosity(returns, scores):
    rows = []
    for agent in CURIOUS:
        tasks = [task for task in TASKS if plays(agent, task)]
        pairs = []
        for task in tasks:
            plain, curious = Cell("ours", agent, task), Cell("curious", agent, task)
            entries = [NOT_MEASURED, "", ""]
            if plain in scores and curious in scores:
                pairs.append((scores[plain], scores[curious]))
                entries = [*(f"{x:.2f}" for x in pairs[-1]), _listed(returns[curious])]
            rows.append([f"`{agent}`", _label(task), *entries])
        if pairs:
            means = [f"**{statistics.mean(column):.2f}**" for column in zip(*pairs)]
            rows.append([f"`{agent}`", f"Mean{_share(len(pairs), len(tasks))}", *means, ""])
    return markdown_table(["Preset", "Task", "Without", "With", "Its returns"], rows)


def _seeds(returns, scores):
    def entries(cell):
        if cell.kind == "peer" and not peer_plays(cell.agent, cell.task):
            return ["", ""]
        if cell not in returns:
            return [NOT_MEASURED, ""]
        found = returns[cell]
        return [f"{scores[cell]:.2f}{_share(len(found), SEEDS)}", _listed(found)]

    rows = []
    for cell in cells():
        peer = Cell("peer", cell.agent, cell.task)
        if cell.kind == "ours" and (cell in returns or peer in returns):
            names = [f"`{cell.agent}`", _label(cell.task), f"{cell.steps:,}"]
            rows.append([*names, *entries(cell), *entries(peer)])
    columns = ["Preset", "Task", "Steps", "Score", "Returns", "Stable-Baselines3", "Its returns"]
    return markdown_table(columns, rows)


def _tasks():
    rows = [
        [_label(name), task.suite, f"{task.random:,}", f"{task.reference:,}", task.source]
        for name, task in TASKS.items()
    ]
    return markdown_table(["Task", "Suite", "Random", "Reference", "Which is"], rows)
