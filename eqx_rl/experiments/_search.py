"""Successive halving in waves of trials, which Optuna proposes and is told of."""

import collections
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
        self._scores_at: dict[int, list[float]] = collections.defaultdict(list)
        self.asked = 0

    def stored_trials(self) -> int:
        count = 0
        while (record := self._read(f"trials-from-{count}", "parameters")) is not None:
            count += len(record["parameters"])
        return count

    def run_wave(self, size: int, on_end: Callable[[int], object]) -> None:
        """Asks for `size` trials, or those that are stored. `on_end` hears how many end."""
        name = f"trials-from-{self.asked}"
        record = self._read(name, "parameters", "block_size", "scores")
        trials = self._ask(size, record)
        parameters = [trial.params for trial in trials]
        if record is None:
            block_size = self._training.block_size
            record = {"parameters": parameters, "block_size": block_size, "scores": {}}
            self._write(name, record)
        training = self._training_for(name, record)
        numbers = np.array([trial.number for trial in trials])
        keys = jax.vmap(jr.fold_in, (None, 0))(self._run_key, numbers)
        members = Members(training, parameters, keys)
        # An unfinished wave needs its runs again, which its checkpoints hold.
        must_train = str(self._rungs[-1]) not in record["scores"]
        going = list(range(len(trials)))
        for steps in self._rungs:
            is_last = steps == self._rungs[-1]
            if must_train:
                label = f"to step {steps:,}"
                scores = members.train(going, steps, self._score_key, label=label, is_last=is_last)
                record["scores"].setdefault(str(steps), [scores[i] for i in going])
                self._write(name, record)
            scores = dict(zip(going, record["scores"][str(steps)], strict=True))
            going = [] if is_last else self._survivors(scores, steps, members, training)
            for i, score in scores.items():
                self._tell(trials[i], score, steps, goes_on=i in going)
            on_end(len(scores) - len(going))
        delete_checkpoints(training.checkpoints)

    def confirm(self, finalists: list[Any], seeds: int) -> dict[int, list[float]]:
        """By trial number, the scores of new runs on seeds that the search has not used."""
        name = "finalists-" + "-".join(str(trial.number) for trial in finalists)
        record = self._read(name, "block_size", "scores")
        if record is None:
            record = {"block_size": self._training.block_size, "scores": []}
            self._write(name, record)
        training = self._training_for(name, record)
        if not record["scores"]:
            run_key, score_key = jr.split(self._fresh_key)
            # All finalists get the same seeds, so that their differences are their own.
            keys = jr.split(run_key, seeds)[np.tile(np.arange(seeds), len(finalists))]
            parameters = [trial.params for trial in finalists for _ in range(seeds)]
            everyone = list(range(len(parameters)))
            scores = Members(training, parameters, keys).train(
                everyone, self._rungs[-1], score_key, label="fresh seeds", is_last=True
            )
            record["scores"] = np.reshape([scores[i] for i in everyone], (-1, seeds)).tolist()
            self._write(name, record)
        delete_checkpoints(training.checkpoints)
        return {trial.number: x for trial, x in zip(finalists, record["scores"], strict=True)}

    def _ask(self, size: int, record: Json) -> list[Any]:
        import optuna

        study = self._study
        # A sampler's own random state is not stored, so each wave seeds a new one.
        seed = jr.bits(jr.fold_in(self._sampler_key, self.asked), (), np.uint32)
        study.sampler = self._sampler(seed=int(seed))
        if record is not None:
            size = len(record["parameters"])
            for parameters in record["parameters"]:
                study.enqueue_trial(parameters)
        ranges = self._training.space.ranges
        distributions = {name: x._distribution(optuna.distributions) for name, x in ranges.items()}
        self.asked += size
        return [study.ask(distributions) for _ in range(size)]

    def _survivors(
        self, scores: dict[int, float | None], steps: int, members: Members, training: Training
    ) -> list[int]:
        """Those among the best `1 / reduction` of all trials so far at these steps, with ties."""
        judged = {i: x for i, x in scores.items() if x is not None and not math.isnan(x)}
        rivals = self._scores_at[steps]
        rivals += judged.values()
        rivals.sort(reverse=True)
        bar = rivals[(len(rivals) - 1) // self._reduction] if rivals else math.inf
        # A trial that has not begun to learn cannot be judged.
        ranking = {i: math.inf for i, x in scores.items() if x is None} | judged
        survivors = []
        for group in members.groups(sorted(ranking, key=lambda i: -ranking[i])):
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
            # Samplers ignore a failed trial, but learn to avoid the likes of a pruned one.
            trial.set_user_attr("diverged", True)
            self._study.tell(trial, state=TrialState.PRUNED)
            return
        trial.report(score, steps)
        if steps == self._rungs[-1]:
            self._study.tell(trial, score)
        elif not goes_on:
            self._study.tell(trial, state=TrialState.PRUNED)

    def _training_for(self, name: str, record: Json) -> Training:
        """What was begun keeps its blocks, even on a machine that would choose others."""
        checkpoints = None
        if self._folder is not None:
            checkpoints = Checkpoints(self._folder.work / name, keep=1)
        return dataclasses.replace(
            self._training, block_size=record["block_size"], checkpoints=checkpoints
        )

    def _read(self, name: str, *keys: str) -> Json:
        if self._folder is None or not (path := self._folder.work / f"{name}.json").exists():
            return None
        return read_json(path, *keys)

    def _write(self, name: str, record: Json) -> None:
        if self._folder is not None:
            write_json(self._folder.work / f"{name}.json", record)
