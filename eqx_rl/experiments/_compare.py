"""Training several methods on several tasks, with several seeds."""

import contextlib
import dataclasses
import hashlib
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from tqdm.auto import tqdm

from ..backend._random import as_key
from ..files._checkpoints import Checkpoints
from ..files._describe import describe_value
from ..files._identity import Identity
from ..files._save import PathLike, load, save_with_notes
from ..files._saved_tree import opened
from ..runs._environments import Env, as_env
from ..runs._run import AbstractRun
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count
from ..support._tree import describe
from ..support._types import Count, Key, Tree
from ..training._checks import check_can_train
from ..training._history import History, columns_of, from_columns
from ..training._options import Options
from ..training._scores import usual_scores
from ..tuning._blocks import check_is_one_run, choose_block_size, train_in_blocks
from ._comparison import Comparison
from ._folder import Folder, check_single_process, delete_checkpoints

Method: TypeAlias = Callable[..., AbstractRun]
TaskScore: TypeAlias = Callable[[Tree, Any, Key], Tree]
_EPISODES = 32
_LONGEST_STEM = 40


@final
@dataclasses.dataclass(frozen=True)
class _Cell:
    """One method on one task. Its seeds are one population."""

    method: str
    task: str
    build: Method
    env: Any
    steps: int
    run_key: Key
    score_key: Key

    @property
    def title(self) -> str:
        return f"{self.method!r} on {self.task!r}"

    def make(self, *, key: Key) -> AbstractRun:
        return self.build(self.env, key=key)


@final
@dataclasses.dataclass(frozen=True)
class _Scoring:
    """`train`'s `evaluate` for one cell."""

    env: Any
    key: Key
    score: TaskScore | None
    episodes: Any

    def __call__(self, runs: AbstractRun) -> Tree:
        if self.score is not None:
            return self.score(runs, self.env, self.key)
        # In the task itself, since a method may train on a version of it with other rewards.
        return usual_scores(runs.agent, self.env, episodes=self.episodes, key=self.key)


def compare(
    methods: Mapping[str, Method],
    tasks: Mapping[str, Env],
    steps: Count | Mapping[str, Count],
    *,
    seeds: Count = 8,
    folder: PathLike | None = None,
    key: Key,
    episodes: Count | None = None,
    score: TaskScore | None = None,
    records: Count = 20,
    block_size: Count | None = None,
    exact: bool = True,
    progress: bool = True,
) -> Comparison:
    """Trains every method on every task, with the seeds as a population, and gathers the scores.

    All runs are built once before any trains, so that a method that does not fit a task fails at
    the start. The keys of a task depend only on `key` and its name, and all methods share them.

    Args:
        methods: By name, functions that are called as `method(env, key=key)`, such as presets.
        tasks: By name, environments.
        steps: Environment steps for each run, or a dict of those by task.
        seeds: How many runs each method has on each task.
        folder: Where to keep the work, so that the same call resumes it. A later call may add
            methods and tasks; any other change is refused. To redo a method, delete its files in
            the folder's `work`.
        key: For the runs and their evaluations.
        episodes: How many greedy episodes of the task make an evaluation; by default 32. A
            two-player game is played so often from each side, against random moves.
        score: In place of those, `score(runs, env, key)` gives scores `[seeds, ...]`.
        records: How many evenly spaced evaluations a curve has. The last is the final score.
        block_size: As for `sweep`.
        exact: The episodes of an environment on the host cannot be saved. So to end as an unbroken
            call would, a resumed one starts again the one population that was under way there. With
            `False` that resumes too, from new episodes.
        progress: Whether to show progress bars.
    """
    check_single_process("compare")
    seeds = as_count(seeds, "seeds")
    records = as_count(records, "records")
    key = as_key(key)
    cells = _cells(methods, tasks, steps, key)
    if score is None:
        episodes = as_count(_EPISODES if episodes is None else episodes, "episodes")
    elif episodes is not None or not callable(score):
        raise TypeError("`score` is a function of `(runs, env, key)`, in place of `episodes`.")
    store = None if folder is None else Folder(folder, "compare")
    shapes = {
        cell.title: _checked_shapes(cell, seeds, is_evaluated=score is None) for cell in cells
    }
    histories: dict[str, dict[str, History]] = {method: {} for method in methods}
    with contextlib.ExitStack() as stack:
        if store is not None:
            settings = {"seeds": seeds, "records": records, "episodes": episodes, "score": score}
            stack.enter_context(_claim(store, cells, settings | {"key": jr.key_data(key)}))
        for cell in stack.enter_context(tqdm(cells, "comparing", disable=not progress)):
            result = None if store is None else _result_file(store, cell.method, cell.task)
            checkpoints = None if result is None else Checkpoints(result.with_suffix(""), keep=1)
            if result is not None and result.exists():
                history = _read_history(result)
            else:
                resumes = not (exact and isinstance(shapes[cell.title].env, AbstractHostEnv))
                scores = _Scoring(cell.env, cell.score_key, score, episodes)
                label = f"{cell.method} on {cell.task}" if progress else None
                saving = checkpoints if resumes else None
                options = Options(records, True, [], scores, saving, None, label)
                agents, history = _train(cell, shapes[cell.title], seeds, block_size, options)
                if result is not None:
                    save_with_notes(result, agents, columns_of(history))
                del agents
            delete_checkpoints(checkpoints)
            histories[cell.method][cell.task] = history
    results = Comparison(histories)
    _warn_if_diverged(results)
    return results


def load_comparison(folder: PathLike) -> Comparison:
    """The results that `compare` has left in `folder`. It needs neither methods nor tasks."""
    store = Folder(folder, "compare")
    notes = store.notes()
    histories = {}
    for method in notes["methods"]:
        files = {task: _finished_file(store, method, task) for task in notes["tasks"]}
        histories[method] = {task: _read_history(file) for task, file in files.items()}
    return Comparison(histories)


def load_agents(folder: PathLike, method: str, task: str, like: Tree = ...) -> Tree:
    """The population `[seeds]` that `compare` has trained. `like` is as for `load`."""
    store = Folder(folder, "compare")
    notes = store.notes()
    if method not in notes["methods"] or task not in notes["tasks"]:
        raise ValueError(
            f"{store.path} has no {method!r} on {task!r}. Its methods are {notes['methods']}, and "
            f"its tasks {notes['tasks']}."
        )
    return load(_finished_file(store, method, task), like)


def _cells(
    methods: Mapping[str, Method],
    tasks: Mapping[str, Env],
    steps: Count | Mapping[str, Count],
    key: Key,
) -> list[_Cell]:
    _check_names(methods, "methods", '{"PPO": rl.presets.ppo}')
    _check_names(tasks, "tasks", '{"Pole": rl.GymnaxEnv("CartPole-v1")}')
    for name, method in methods.items():
        if not callable(method):
            raise TypeError(
                f"The method {name!r} is {describe(method)}. Give a function that builds a run, "
                "as `lambda env, key: rl.presets.ppo(env, clip=0.1, key=key)`."
            )
    if not isinstance(steps, Mapping):
        steps = dict.fromkeys(tasks, steps)
    if steps.keys() != tasks.keys():
        raise ValueError(f"`steps` needs one entry for each of {list(tasks)}, got {list(steps)}.")
    cells = []
    for task, env in tasks.items():
        env = as_env(env)
        count = as_count(steps[task], "steps")
        run_key, score_key = jr.split(jr.fold_in(key, np.uint32(zlib.crc32(_as_bytes(task)))))
        for name, method in methods.items():
            cells.append(_Cell(name, task, method, env, count, run_key, score_key))
    return cells


def _check_names(named: object, argument: str, example: str) -> None:
    if not isinstance(named, Mapping) or not named or not all(isinstance(x, str) for x in named):
        raise TypeError(
            f"`{argument}` must be a dict by name, such as `{example}`. Got {describe(named)}."
        )


def _checked_shapes(cell: _Cell, seeds: int, *, is_evaluated: bool) -> AbstractRun:
    """The shapes of one of its runs, whose agent must be able to play the task as it was given."""
    try:
        run = check_is_one_run(cell.make(key=cell.run_key), f"The method {cell.method!r}")
        check_can_train(run, cell.steps, seeds)
    except Exception as error:
        error.add_note(f"This was in building {cell.title}.")
        raise
    if is_evaluated and not isinstance(cell.env, AbstractHostEnv):
        try:
            eqx.filter_eval_shape(_Scoring(cell.env, cell.score_key, None, 1), run)
        except Exception as error:
            error.add_note(
                f"This was in evaluating {cell.title}. If the method wraps the task so that it "
                "looks different, pass `score=lambda runs, env, key: ...`."
            )
            raise
    return eqx.filter_eval_shape(lambda run: run, run)


def _claim(
    folder: Folder, cells: list[_Cell], settings: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """A method is known by the run that it builds, however that function is written."""
    described = {}
    for name, value in settings.items():
        described |= describe_value(value, name)
    runs = {}
    for cell in cells:
        identity = Identity.of(cell.make(key=cell.run_key), None, None)
        beside_run = {"steps": str(cell.steps)} | describe_value(cell.env, "task")
        identity = dataclasses.replace(identity, settings=identity.settings | beside_run)
        runs[cell.title] = identity, _result_file(folder, cell.method, cell.task).stem
    methods = list(dict.fromkeys(cell.method for cell in cells))
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    return folder.claimed(described, runs, {"methods": methods, "tasks": tasks})


def _train(
    cell: _Cell, shapes: AbstractRun, seeds: int, block_size: Count | None, options: Options
) -> tuple[Tree, History]:
    keys = jax.vmap(jr.fold_in, (None, 0))(cell.run_key, np.arange(seeds))
    size = choose_block_size(shapes, seeds, block_size, options.checkpoints, 1)
    return train_in_blocks(lambda key: cell.make(key=key), keys, {}, cell.steps, size, options)


def _result_file(folder: Folder, method: str, task: str) -> Path:
    """Names may hold any character, and some file systems ignore case: hence the digest."""
    stems = [re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST_STEM] for name in (method, task)]
    digest = hashlib.sha256(_as_bytes(ascii((method, task)))).hexdigest()[:12]
    return folder.work / f"{stems[0]}-{stems[1]}-{digest}.safetensors"


def _finished_file(folder: Folder, method: str, task: str) -> Path:
    path = _result_file(folder, method, task)
    if not path.exists():
        raise FileNotFoundError(
            f"In {folder.path}, {method!r} on {task!r} is unfinished. Call `rl.compare` again."
        )
    return path


def _as_bytes(name: str) -> bytes:
    return name.encode(errors="backslashreplace")


def _read_history(path: Path) -> History:
    with opened(path) as file:
        return from_columns(file.notes())


def _warn_if_diverged(results: Comparison) -> None:
    failures = [
        f"{method!r} on {task!r} with seeds {np.flatnonzero(np.isnan(scores[:, i])).tolist()}"
        for method, scores in results.scores.items()
        for i, task in enumerate(results.tasks)
        if np.isnan(scores[:, i]).any()
    ]
    if failures:
        warnings.warn(
            f"These diverged, and score NaN: {'; '.join(failures)}. So does any statistic of them. "
            "Mend the method, or put in the score of a failure with `np.nan_to_num`.",
            RuntimeWarning,
            stacklevel=3,
        )
