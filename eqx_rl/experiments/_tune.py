"""Searching for the best settings."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.random as jr
import numpy as np
from tqdm.auto import tqdm

from ..backend._kernels import on_cpu
from ..backend._random import as_key
from ..core._env import AbstractEnv
from ..files._describe import Description, describe_value
from ..files._identity import Identity
from ..files._save import PathLike
from ..runs._source import AbstractHostEnv
from ..support._arguments import as_count, as_optional_count
from ..support._extras import import_extra
from ..support._types import Count, Key
from ..training._checks import check_can_train
from ..training._scores import scores_of_runs
from ..tuning._blocks import Maker, closed_over, members_that_fit
from ._folder import Folder, check_single_process
from ._members import Score, Training
from ._ranges import AbstractRange
from ._search import Search
from ._search_space import SearchSpace

if TYPE_CHECKING:
    from optuna import Study
else:
    Study = object

_EPISODES = 16
_WAVE_SIZE = 16
_LEAST_BLOCK = 4


def tune(
    make: Maker,
    ranges: Mapping[str, AbstractRange],
    steps: Count,
    *,
    trials: Count = 64,
    key: Key,
    score: Score | None = None,
    rungs: Count = 3,
    reduction: Count = 4,
    finalists: Count = 3,
    seeds: Count = 4,
    sampler: Callable[..., Any] | None = None,
    wave_size: Count | None = None,
    block_size: Count | None = None,
    folder: PathLike | None = None,
    exact: bool = True,
    progress: bool = True,
) -> tuple[dict[str, Any], Study]:
    """Searches for the settings that score highest after `steps`. It needs the extra `tune`.

    Optuna proposes a wave of trials at a time, each with a seed of its own. Those that differ only
    in arrays train as populations. By default they are scored at 1/16 and at 1/4 of `steps`, and
    each time the best quarter goes on (successive halving; Jamieson and Talwalkar, 2016). At the
    end the best few train again on fresh seeds, and the highest mean wins.

    Args:
        make: Builds one run, as `make(key=key, **settings)`.
        ranges: By name, a `Uniform`, a `LogUniform`, an `Integers` or a `Choice`.
        steps: Environment steps for a trial that is not stopped early.
        trials: How many settings to try.
        key: For the settings, the runs and their scores.
        score: `score(runs, key)` gives scores `[members, ...]`, whose means are to be maximised.
            By default each member plays 16 greedy episodes in its own environment or, in a
            two-player game, 16 games from each side against random moves.
        rungs: How many times a trial is scored, its end included. With 1, none is stopped early.
        reduction: One trial in so many goes on at a rung, for so many times the steps.
        finalists: How many of the best trials train again. With 0, the best trial wins as it is.
        seeds: How many fresh seeds each finalist gets.
        sampler: One of Optuna's classes, or a function that is called as `sampler(seed=seed)`.
            By default `optuna.samplers.TPESampler`.
        wave_size: How many trials are proposed before any of them is scored. By default 16 or
            `block_size`, or fewer if their runs would not fit in memory.
        block_size: How many members train at once. In JAX environments every block is filled, so
            no fewer go on at a rung. By default it is 4 on a CPU, rounded up to its devices, and
            elsewhere all the trials that are left of a wave.
        folder: Where to keep the work, so that the same call resumes it, and one with more `trials`
            extends it. A folder of another search is refused.
        exact: As for `compare`: in environments on the host, whether a resumed call starts the wave
            under way again, and so ends as an unbroken one would.
        progress: Whether to show progress bars.

    Returns:
        The best settings, for `make`, and the `optuna.Study`. Its `user_attrs` have the winner's
        number as `"best_trial"`, and the finalists' `"fresh_scores"` by their numbers. A trial that
        diverged, or whose sizes `make` refused, is pruned, and has the user attribute `"diverged"`
        or `"refused"`.

    Raises:
        RuntimeError: If every trial diverged, or every finalist did on a fresh seed.
    """
    optuna = import_extra("optuna", "tune", "`rl.tune`")
    check_single_process("tune")
    steps = as_count(steps, "steps")
    trials = as_count(trials, "trials")
    reduction = as_count(reduction, "reduction", minimum=2)
    rung_steps = _rung_steps(steps, as_count(rungs, "rungs"), reduction)
    finalists = as_count(finalists, "finalists", minimum=0)
    seeds = as_count(seeds, "seeds")
    wave_size = as_optional_count(wave_size, "wave_size")
    block_size = as_optional_count(block_size, "block_size")
    sampler = _checked_sampler(sampler, optuna)
    key = as_key(key)
    space = SearchSpace(closed_over(make), ranges, key)
    for parameters in space.examples:
        check_can_train(space.lone_run(parameters), steps, trials)
    if wave_size is None:
        most = max(_WAVE_SIZE, block_size or 0)
        wave_size = min(members_that_fit(run, most, 1) for run in space.shapes)
    if block_size is not None and block_size > wave_size:
        raise ValueError(f"`block_size={block_size}` is more than a wave of {wave_size}: lower it.")
    env = space.shapes[0].env
    blocks = _blocks(env, min(wave_size, trials), reduction, block_size)
    is_saved = not (exact and isinstance(env, AbstractHostEnv))
    training = Training(space, _checked_score(score, env), *blocks, is_saved, progress)
    study = _new_study(optuna)
    store = None if folder is None else Folder(folder, "tune")
    search = Search(study, training, rung_steps, reduction, sampler, store, key)
    with contextlib.ExitStack() as stack:
        if store is not None:
            settings = {"steps": steps, "rungs": rung_steps, "reduction": reduction, "seeds": seeds}
            settings |= {"key": jr.key_data(key), "score": score, "sampler": sampler}
            stack.enter_context(_claim(store, space, settings))
            search.check_stored(trials, block_size)
        bar = stack.enter_context(
            tqdm(desc="tuning", total=trials, unit=" trials", disable=not progress)
        )
        while search.asked < trials:
            search.run_wave(min(wave_size, trials - search.asked), bar.update)
            if progress and (ranked := _ranked(study)):
                bar.set_postfix_str(f"best {ranked[0].value:.4g}")
        _warn_if_refused(study)
        winner = _winner(study, search, finalists, seeds)
    return space.settings(winner.params), study


def _rung_steps(steps: int, rungs: int, reduction: int) -> list[int]:
    ends = [steps]
    while len(ends) < rungs and ends[0] >= reduction:
        ends.insert(0, ends[0] // reduction)
    return ends


def _checked_sampler(sampler: Callable[..., Any] | None, optuna: ModuleType) -> Callable[..., Any]:
    if sampler is None:
        return optuna.samplers.TPESampler
    if not callable(sampler):
        raise TypeError(
            "Each wave seeds a sampler of its own, so `sampler` must be a class, such as "
            f"`optuna.samplers.RandomSampler`, or a function of `seed`. Got {sampler!r}."
        )
    return sampler


def _checked_score(score: Score | None, env: object) -> Score:
    if score is None:
        if not isinstance(env, AbstractEnv | AbstractHostEnv):
            raise TypeError(
                "These runs have no environment to be scored in. Give `make` one, or pass "
                "`score=lambda runs, key: ...`."
            )
        return functools.partial(scores_of_runs, episodes=_EPISODES)
    if not callable(score):
        raise TypeError(f"`score` must be a function of `(runs, key)`, got {score!r}.")
    return score


def _blocks(env: object, wave_size: int, reduction: int, size: int | None) -> tuple[int, bool]:
    """The members in a block, and whether a smaller one is padded so as to compile nothing."""
    if isinstance(env, AbstractHostEnv):  # The steps of a copy would cost more than a compilation.
        return size or wave_size, False
    if size is not None:
        return size, True
    if not on_cpu():  # Few members take nearly as long as many.
        return wave_size, False
    # As many as pass the first rung, and as many more as leave no core idle.
    survivors = max(wave_size // reduction, min(wave_size, _LEAST_BLOCK))
    return min(survivors + -survivors % jax.device_count(), wave_size), True


def _new_study(optuna: ModuleType) -> Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # It would announce the study.
    try:
        return optuna.create_study(direction="maximize", study_name="eqx_rl")
    finally:
        optuna.logging.set_verbosity(verbosity)


def _claim(
    folder: Folder, space: SearchSpace, settings: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """A search is known by the runs that `make` builds, however that function is written."""
    described: Description = {"ranges": repr(space.ranges)}
    for name, value in settings.items():
        described |= describe_value(value, name)
    runs = {}
    for parameters in space.examples:
        runs[f"the run of {parameters}"] = Identity.of(space.lone_run(parameters), None, None), ""
    return folder.claimed(described, runs)


def _ranked(study: Study) -> list[Any]:
    """The trials that trained to the end, best first. Of equals, the one that rose sooner."""
    trials = [x for x in study.get_trials(deepcopy=False) if x.state.name == "COMPLETE"]
    return sorted(trials, key=lambda x: list(x.intermediate_values.values())[::-1], reverse=True)


def _warn_if_refused(study: Study) -> None:
    refused = [x for x in study.get_trials(deepcopy=False) if "refused" in x.user_attrs]
    if refused:
        warnings.warn(
            f"`make` refused {len(refused)} trials, which did not train. The first had "
            f"{refused[0].params}: {refused[0].user_attrs['refused']}",
            stacklevel=3,
        )


def _winner(study: Study, search: Search, finalists: int, seeds: int) -> Any:
    ranked = _ranked(study)
    if not ranked:
        raise _diverged("Every trial that was not stopped early", study)
    winner = ranked[0]
    if finalists:
        fresh_scores = search.confirm(ranked[:finalists], seeds)
        study.set_user_attr("fresh_scores", fresh_scores)
        means = np.mean(list(fresh_scores.values()), axis=1)
        if np.isnan(means).all():
            raise _diverged("On a fresh seed, every finalist", study)
        winner = ranked[np.nanargmax(means)]
    study.set_user_attr("best_trial", winner.number)
    return winner


def _diverged(who: str, study: Study) -> RuntimeError:
    error = RuntimeError(
        f"{who} diverged, or had a score that is not finite. Lower the range of the learning rate, "
        "and try `rl.check_env` on your own environment. The trials are this exception's `study`."
    )
    vars(error)["study"] = study
    return error
