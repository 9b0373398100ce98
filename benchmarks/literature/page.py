"""The saved curves as a page of tables and figures."""

import jax.random as jr
import numpy as np
from common.markdown_table import markdown_table
from experiments.spelling import every_seed, number
from matplotlib.figure import Figure

import eqx_rl as rl

from .suites import CURVES, METHOD, PLANNING, SUITES

COLUMNS = (
    "Agent",
    "Task",
    "Mean (95% interval)",
    "Every seed",
    "In training",
    "Published",
    "Time, s",
)
PLANNING_COLUMNS = "Task", "Planner", "Mean", "Every seed", "Milliseconds an action"
AXES = {"steps": "environment steps", "seconds": "seconds of training"}


def write_page(saved, folder):
    """`saved` has each seed's curves, by the name of their cell."""
    parts = ["# Published benchmarks", METHOD]
    for name, suite in SUITES.items():
        cells = {
            (agent, task): [*saved[f"{name}.{agent}.{task}"].values()]
            for agent in suite.agents
            for task in suite.tasks_of(agent)
        }
        parts += [f"## {suite.title}", f"```sh\npython benchmarks/published.py {name}\n```"]
        if done := {cell: seeds for cell, seeds in cells.items() if seeds}:
            parts.append(markdown_table(COLUMNS, rows(suite, done)))
            draw(suite, done).savefig(folder / f"published-{name}.png", dpi=110)
            parts += [f"![Evaluated returns: {suite.title}](published-{name}.png)", machines(done)]
        if missing := [f"{suite.agents[x].label} on {y}" for x, y in cells if (x, y) not in done]:
            parts.append(f"Not run: {', '.join(missing)}.")
        parts.append(suite.notes)
        if planned := planning_rows(done):
            parts += ["### With a planner", PLANNING, markdown_table(PLANNING_COLUMNS, planned)]
    (page := folder / "published.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return page


def column(seeds, name):
    """`[seeds, points]`"""
    return np.array([seed[name] for seed in seeds])


def interval(scores):
    """Of the mean over the seeds, which are the first axis."""
    return rl.bootstrap_interval(scores, 0, statistic=np.mean, key=jr.key(0))


def rows(suite, cells):
    table = []
    for name, agent in suite.agents.items():
        by_task = {task: cells[name, task] for task in suite.tasks if (name, task) in cells}
        for task, seeds in by_task.items():
            label = task + "*" * (task in agent.tuned_on)
            table.append(row(suite, agent, label, seeds, agent.published.get(task)))
        if suite.share_a_scale and len(by_task) == len(suite.tasks):
            published = np.mean([*agent.published.values()]) if agent.published else None
            table.append(row(suite, agent, "**Mean**", means_over(by_task.values()), published))
    return table


def planning_rows(cells):
    table = []
    for (_, task), seeds in cells.items():
        for name in seeds[0].get("planners", ()):
            results = [seed["planners"][name] for seed in seeds]
            scores = column(results, "return")
            cost = np.median(column(results, "milliseconds"))
            table.append([task, name, number(scores.mean()), every_seed(scores), f"{cost:.2g}"])
    return table


def means_over(tasks):
    """For each seed that all tasks have, its curves averaged over them."""
    return [{name: column(same_seed, name).mean(0) for name in CURVES} for same_seed in zip(*tasks)]


def row(suite, agent, task, seeds, published):
    steps, seconds, training, scores = (column(seeds, name)[:, -1] for name in CURVES)
    low, high = map(number, interval(scores))
    share = "" if published is None else f"{number(published)} ({scores.mean() / published:.0%})"
    early = f", stopped at {steps.mean():,.0f} steps" * bool(steps.mean() < suite.steps)
    return [
        agent.label + early,
        task,
        number(scores.mean()) + f" ({low} to {high})" * (len(seeds) > 1),
        every_seed(scores),
        number(training.mean()),
        share,
        f"{seconds.mean():,.0f}",
    ]


def machines(cells):
    def describe(seed):
        alone = "one seed at a time" if seed["members"] == 1 else f"{seed['members']} seeds at once"
        return "{hardware}, {alone}, with {versions}".format(**seed["machine"], alone=alone)

    return f"Measured on {'; '.join(sorted({describe(x) for y in cells.values() for x in y}))}."


def draw(suite, cells):
    """A panel for each task and, where agents race, more against the clock."""
    panels = [(task, "steps") for task in suite.tasks]
    if suite.is_timed:
        panels += [(task, "seconds") for task in suite.tasks]
    elif any(agent.peer for agent in suite.agents.values()):
        panels.append((suite.tasks[0], "seconds"))
    height = 2 if suite.is_timed and len(suite.tasks) > 1 else 1
    width = len(panels) // height
    figure = Figure(figsize=(3.2 * width, 3 * height), layout="constrained")
    for axes, (task, along) in zip(figure.subplots(height, width, squeeze=False).flat, panels):
        for i, (name, agent) in enumerate(suite.agents.items()):
            if seeds := cells.get((name, task)):
                x, scores = column(seeds, along).mean(0), column(seeds, "evaluation")
                axes.plot(x, scores.mean(0), color=f"C{i}", label=agent.label)
                axes.fill_between(x, *interval(scores), color=f"C{i}", alpha=0.2, linewidth=0)
            if along == "steps" and task in agent.published:
                axes.plot(suite.steps, agent.published[task], "x", color=f"C{i}")
        axes.set(title=task, xlabel=AXES[along], xlim=(0, None))
        axes.locator_params(axis="x", nbins=4)
    figure.axes[0].set(ylabel="greedy return")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    named = [lines[agent.label] for agent in suite.agents.values() if agent.label in lines]
    figure.legend(
        handles=named, loc="outside upper center", ncols=min(len(named), width + 1), frameon=False
    )
    return figure
