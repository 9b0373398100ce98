"""Successive halving in waves of trials, which Optuna proposes and is told of."""

import collections
import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, final

import jax
import jax.random as jr
import numpy as np

from ..files._checkpoints import Checkpoints
from ..files._tensors import Json
from ..support._types import Key
from ._folder import Folder, delete_checkpoints, read_json, write_json
from ._members import Members, Training


@final
class Search:
    """Fills an Optuna study, a wave at a time.

    With a folder, each wave has a file with its parameters and its scores so far. A resumed search
    tells those to a new study in the same order, and so goes on as an unbroken one would.

    Args:
        study: An empty one.
        training: How trials train.
        rungs: The steps at which trials are scored, and all but the best are stopped.
        reduction: One in so many goes on.
        sampler: Called as `sampler(seed=seed)` for each wave.
        folder: Where to keep the work, if anywhere.
        key: For the trials' parameters, runs and scores.
    """

    def __init__(
        self,
        study: Any,
        training: Training,
        rungs: list[int],
        reduction: int,
        sampler: Callable[..., Any],
        folder: Folder | None,
        key: Key,
    ):
        self._study = study
        self._training = training
        self._rungs = rungs
        self._reduction = reduction
        self._sampler = sampler
        self._folder = folder
        self._sampler_key, self._run_key, self._score_key, self._fresh_key = jr.split(key, 4)
        self._ranks_at: dict[int, list[tuple[float, ...]]] = collections.defaultdict(list)
        self._earlier_scores: dict[int, tuple[float, ...]] = collections.defaultdict(tuple)
        self.asked = 0

    def check_stored(self, trials: int, block_size: int | None) -> None:
        """Raises if the waves in the folder would overrule these arguments of `tune`."""
        count = 0
        while record := self._read(f"trials-from-{count}", "parameters", "block_size", "scores"):
            is_finished = str(self._rungs[-1]) in record["scores"]
            if not is_finished and block_size not in (None, record["block_size"]):
                raise ValueError(
                    f"The wave under way trains in blocks of {record['block_size']}. Pass that "
                    f"`block_size`, or delete `work/trials-from-{count}*` to start the wave again."
                )
            count += len(record["parameters"])
        if count > trials:
            raise ValueError(
                f"The folder holds {count} trials, which is more than `trials={trials}`. Raise it, "
                "or name another folder."
            )

    def run_wave(self, size: int, on_end: Callable[[int], object]) -> None:
        """Asks for `size` trials, or those that are stored. `on_end` hears how many end."""
        name = f"trials-from-{self.asked}"
        record = self._read(name, "parameters", "block_size", "is_padded", "scores")
        trials = self._ask(size, record)
        parameters = [trial.params for trial in trials]
        training = self._training_for(name)
        if record is None:
            blocks = {"block_size": training.block_size, "is_padded": training.is_padded}
            record = {"parameters": parameters, **blocks, "scores": {}}
        # What has been scored keeps its blocks, since they decided which trials went on.
        training = dataclasses.replace(
            training, block_size=record["block_size"], is_padded=record["is_padded"]
        )
        numbers = np.array([trial.number for trial in trials])
        keys = jax.vmap(jr.fold_in, (None, 0))(self._run_key, numbers)
        members = Members(training, parameters, keys)
        # An unfinished wave needs its runs again, which its checkpoints hold.
        must_train = str(self._rungs[-1]) not in record["scores"]
        going = [i for i, trial in enumerate(trials) if not self._ends_as_refused(trial)]
        on_end(len(trials) - len(going))
        for steps in self._rungs:
            is_last = steps == self._rungs[-1]
            if must_train:
                label = f"to step {steps:,}"
                scores = members.train(going, steps, self._score_key, label=label, is_last=is_last)
                record["scores"].setdefault(str(steps), [scores[i] for i in going])
                self._write(name, record)
            scores = dict(zip(going, record["scores"][str(steps)], strict=True))
            going = [] if is_last else self._survivors(trials, scores, steps, members, training)
            for i, score in scores.items():
                self._tell(trials[i], score, steps, goes_on=i in going)
            on_end(len(scores) - len(going))
        delete_checkpoints(training.checkpoints)

    def confirm(self, finalists: list[Any], seeds: int) -> dict[int, list[float]]:
        """By trial number, the scores of new runs on seeds that the search has not used."""
        name = "finalists-" + "-".join(str(trial.number) for trial in finalists)
        record = self._read(name, "scores")
        training = self._training_for(name)
        if record is None:
            run_key, score_key = jr.split(self._fresh_key)
            # All finalists get the same seeds, so that their differences are their own.
            keys = jr.split(run_key, seeds)[np.tile(np.arange(seeds), len(finalists))]
            parameters = [trial.params for trial in finalists for _ in range(seeds)]
            everyone = list(range(len(parameters)))
            scores = Members(training, parameters, keys).train(
                everyone, self._rungs[-1], score_key, label="fresh seeds", is_last=True
            )
            record = {"scores": np.array([scores[i] for i in everyone]).reshape(-1, seeds).tolist()}
            self._write(name, record)
        delete_checkpoints(training.checkpoints)
        return {trial.number: x for trial, x in zip(finalists, record["scores"], strict=True)}

    def _ask(self, size: int, record: Json) -> list[Any]:
        import optuna

        study = self._study
        # A sampler's own random state is not stored, so each wave seeds a new one.
        seed = jr.bits(jr.fold_in(self._sampler_key, self.asked), (), np.uint32)
        study.sampler = self._sampler(seed=int(seed))
        ranges = self._training.space.ranges
        distributions = {name: x._distribution(optuna.distributions) for name, x in ranges.items()}
        if record is not None:
            stored = record["parameters"]
            size = len(stored)
            # Some samplers keep state in the study, which only drawing again restores. But another
            # version of Optuna may draw otherwise.
            rehearsal = copy.deepcopy(study)
            if [rehearsal.ask(distributions).params for _ in stored] != stored:
                for parameters in stored:
                    study.enqueue_trial(parameters)
        self.asked += size
        return [study.ask(distributions) for _ in range(size)]

    def _ends_as_refused(self, trial: Any) -> bool:
        refusal = self._training.space.refusal(trial.params)
        if refusal is not None:
            self._give_up(trial, "refused", refusal)
        return refusal is not None

    def _give_up(self, trial: Any, cause: str, detail: object) -> None:
        """Samplers ignore a failed trial, but learn to avoid the likes of a pruned one."""
        from optuna.trial import TrialState

        trial.set_user_attr(cause, detail)
        self._study.tell(trial, state=TrialState.PRUNED)

    def _survivors(
        self,
        trials: list[Any],
        scores: dict[int, float | None],
        steps: int,
        members: Members,
        training: Training,
    ) -> list[int]:
        """Those among the best `1 / reduction` of all trials so far at these steps.

        Many may have a task's top score, so of equals the one that rose sooner ranks higher.
        Those that have been equal at every rung all go on.
        """
        judged = {
            i: (score, *self._earlier_scores[trials[i].number])
            for i, score in scores.items()
            if score is not None and not math.isnan(score)
        }
        self._earlier_scores |= {trials[i].number: rank for i, rank in judged.items()}
        rivals = self._ranks_at[steps]
        rivals += judged.values()
        rivals.sort(reverse=True)
        bar = rivals[(len(rivals) - 1) // self._reduction] if rivals else ()
        # A trial that has not begun to learn cannot be judged.
        ranking = {i: (math.inf,) for i, score in scores.items() if score is None} | judged
        survivors = []
        for group in members.groups(sorted(ranking, key=lambda i: ranking[i], reverse=True)):
            count = sum(ranking[i] >= bar for i in group)
            if training.is_padded:  # The next best may as well have the places that copies would.
                count += -count % training.block_size
            survivors += group[:count]
        return sorted(survivors)

    def _tell(self, trial: Any, score: float | None, steps: int, *, goes_on: bool) -> None:
        from optuna.trial import TrialState

        if score is None:
            return
        if math.isnan(score):
            self._give_up(trial, "diverged", True)
            return
        trial.report(score, steps)
        if steps == self._rungs[-1]:
            self._study.tell(trial, score)
        elif not goes_on:
            self._study.tell(trial, state=TrialState.PRUNED)

    def _training_for(self, name: str) -> Training:
        if self._folder is None or not self._training.is_saved:
            return self._training
        checkpoints = Checkpoints(self._folder.work / name, keep=1)
        return dataclasses.replace(self._training, checkpoints=checkpoints)

    def _read(self, name: str, *keys: str) -> Json:
        if self._folder is None or not (path := self._folder.work / f"{name}.json").exists():
            return None
        return read_json(path, *keys)

    def _write(self, name: str, record: Json) -> None:
        if self._folder is not None:
            write_json(self._folder.work / f"{name}.json", record)
