"""However a job stops, its work is kept; and only one job at a time has a folder."""

import os
import signal
import subprocess
import sys
import time

import equinox as eqx
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.runs import _engine

from ..helpers import KEY, QUICK, ROOT, assert_same, dqn_run, keys, stopped_by, train
from ..host.test_gymnasium import Counting, counting_run
from ..reporting.test_logs import logged
from .test_checkpoints import Crash, assert_same_course, crash_at, steps_saved

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has other signals")


@pytest.fixture(scope="module")
def runs():
    return eqx.filter_vmap(dqn_run)(keys(2))


@pytest.fixture
def signal_at(monkeypatch):
    """Sends signals during the chunk that passes some number of iterations."""
    advance, before = _engine.Engine.advance_through, signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def arm(iterations, *numbers):
        def signalled(self, *args):
            advance(self, *args)
            if self.iterations >= iterations:
                monkeypatch.setattr(_engine.Engine, "advance_through", advance)
                for number in numbers:
                    assert signal.getsignal(number) is not signal.SIG_DFL, "It would be killed."
                    signal.raise_signal(number)

        monkeypatch.setattr(_engine.Engine, "advance_through", signalled)

    yield arm
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("numbers", [[signal.SIGINT], [signal.SIGTERM] * 3], ids=["int", "term"])
def test_a_signal_between_records_saves_and_logs_and_the_rerun_ends_as_if_it_had_not_come(
    runs, tmp_path, signal_at, numbers
):
    def call(*more):
        callbacks = [rl.CSVLogger(tmp_path / "log.csv"), *more]
        checkpoints = rl.Checkpoints(tmp_path / "saved")
        return train(runs, 400, records=2, checkpoints=checkpoints, callbacks=callbacks)

    signal_at(1, *numbers)
    seen = []
    kind = KeyboardInterrupt if signal.SIGINT in numbers else SystemExit
    _, history = stopped_by(kind, call, lambda run, x: seen.append((run.steps[0], x.interrupted)))
    assert history.interrupted and history.steps[0].tolist() == [4] and seen == [(4, True)]
    assert steps_saved(tmp_path / "saved") == [4] and logged(tmp_path / "log.csv") == [[4]] * 2
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_same_course(call(), train(runs, 400, records=2))
    assert [path.name for path in tmp_path.glob("*.csv")] == ["log.csv"]
    assert logged(tmp_path / "log.csv") == [[200, 400]] * 2


@pytest.mark.parametrize("iterations", [1, 40], ids=["early", "in the last chunk"])
def test_a_stopped_script_goes_no_further_and_its_rerun_ends_as_an_unbroken_one(
    runs, tmp_path, signal_at, iterations
):
    def script(folder):
        run = runs
        for stage in "abc":
            run, _ = train(run, 160, records=2, checkpoints=rl.Checkpoints(folder / stage))
        return run

    signal_at(iterations, signal.SIGTERM)
    with pytest.raises(SystemExit) as caught:
        script(tmp_path / "stopped")
    assert caught.value.code == 143 and os.listdir(tmp_path / "stopped") == ["a"]
    assert steps_saved(tmp_path / "stopped" / "a") == [4 * iterations]
    assert_same(script(tmp_path / "stopped"), script(tmp_path / "whole"))


def test_no_steps_in_the_middle_of_a_record_leave_the_run_as_it_is(
    runs, tmp_path, signal_at, monkeypatch
):
    checkpoints = rl.Checkpoints(tmp_path)
    monkeypatch.setattr(_engine.Engine, "chunk_seconds", 0)
    signal_at(51, signal.SIGINT)
    stopped, _ = stopped_by(
        KeyboardInterrupt, train, runs, 4000, records=20, checkpoints=checkpoints
    )
    assert stopped.steps[0] % 200
    same, history = train(stopped, 0, checkpoints=checkpoints)
    assert_same(same, stopped)
    assert history.steps[0].tolist() == [200]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_that_lands_in_a_finaliser_is_not_lost(runs):
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def callback(run, history):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL, "It would be killed."
        Doomed()

    assert (
        stopped_by(SystemExit, train, runs, 400, records=10, callbacks=callback)[0].steps[0] <= 80
    )


def test_a_chunk_that_was_sized_in_warm_up_does_not_run_on_into_learning(runs, monkeypatch):
    advance, counts = _engine.Engine.advance_through, []
    monkeypatch.setattr(
        _engine.Engine,
        "advance_through",
        lambda self, n, f: counts.extend(n) or advance(self, n, f),
    )
    late = eqx.tree_at(lambda run: run.warmup_steps, runs, np.full(2, 400, np.int32))
    train(late, 800, records=1)
    ends = np.cumsum(counts).tolist()
    assert counts[ends.index(99) + 1] == 1


@pytest.mark.parametrize("cause", ["callback", "evaluate", "disk"])
def test_the_run_that_an_error_carries_goes_on_in_its_own_folder(
    runs, tmp_path, monkeypatch, cause
):
    def score(run):
        if failing and cause == "evaluate" and run.steps[0] == 60:
            raise Crash
        return run.agent.gamma

    def fill_the_disk(run, history):
        monkeypatch.setattr(os, "fsync", lambda _: crash_at(0)(run, history))

    failing, settings = True, {"checkpoints": rl.Checkpoints(tmp_path, every_steps=50)}
    callbacks = {"callback": crash_at(60), "evaluate": (), "disk": fill_the_disk}[cause]
    with pytest.raises(Crash) as caught:
        train(runs, 100, records=5, evaluate=score, callbacks=callbacks, **settings)
    monkeypatch.undo()
    failing, run = False, caught.value.run
    run, history = train(run, 100 - run.steps[0], records=1, evaluate=score, **settings)
    whole, whole_history = train(runs, 100, records=5)
    assert_same(run, whole)
    assert history.steps[0, [0, 1, -1]].tolist() == [20, 40, 100]
    assert_same(history.episodes.sum(1), whole_history.episodes.sum(1))


def test_a_host_environment_that_raises_is_saved_and_logged_up_to_there(tmp_path):
    settings = {"checkpoints": rl.Checkpoints(tmp_path), "callbacks": rl.CSVLogger(tmp_path / "l")}
    with pytest.raises(OSError, match="fell over") as caught:
        train(counting_run(Counting(5, fails_at=24)), 40, records=2, **settings)
    assert steps_saved(tmp_path) == [23] and logged(tmp_path / "l") == [[20, 23]]
    _, history = train(caught.value.run, 17, records=1, **settings)
    assert logged(tmp_path / "l") == [history.steps.tolist()] == [[20, 40]]


def test_a_callback_may_stop_with_any_one_boolean_and_is_told_off_for_several(runs):
    for answer, records in [(np.array([True]), 1), ([True], 1), (np.array([False]), 2), (7, 2)]:
        _, history = train(runs, 8, callbacks=lambda *_, answer=answer: answer)
        assert history.steps.shape == (2, records)
    with pytest.raises(ValueError, match=r"shape \(2,\).*\.any\(\)"):
        train(runs, 8, callbacks=lambda run, history: history.steps[:, -1] > 0)


JOB = """
import sys, eqx_rl as rl
from tests.helpers import KEY, dqn_run, train

def announce(run, history):
    if history.steps.size == 1:
        print("training", flush=True)

for _ in range(2):
    checkpoints = rl.Checkpoints(sys.argv[1])
    settings = {"records": 1e5, "checkpoints": checkpoints, "callbacks": announce}
    try:
        train(dqn_run(KEY), 4e7, **settings)
    except SystemExit as stop:
        print(stop.history.interrupted, stop.run.steps, flush=True)
    sys.stdin.readline()
"""


@pytest.mark.slow
def test_a_real_job_holds_its_folder_stops_at_sigterm_and_leaves_no_lock_when_killed(tmp_path):
    def second_job():
        return train(dqn_run(KEY), 8, checkpoints=rl.Checkpoints(tmp_path))

    def wait_for_lock():
        for _ in range(1000):
            if (tmp_path / ".job").exists():
                return
            time.sleep(0.01)

    command = [sys.executable, "-W", "ignore", "-c", JOB, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | QUICK, **pipes) as job:
        try:
            assert job.stdout.readline() == "training\n"
            with pytest.raises(RuntimeError, match=f"in use by another job .process {job.pid} "):
                second_job()
            job.terminate()
            interrupted, steps = job.stdout.readline().split()
            assert interrupted == "True" and steps_saved(tmp_path) == [int(steps)]
            assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"]
            print(file=job.stdin, flush=True)
            wait_for_lock()
        finally:
            job.kill()
    assert (tmp_path / ".job").exists()
    with pytest.raises(ValueError, match="this call ends at 8"):  # It gets as far as the files.
        second_job()


def test_a_forked_worker_does_not_hold_the_lock(tmp_path):
    from eqx_rl.files._lock import _OPEN_FILES, locked

    with locked(tmp_path), pytest.warns(RuntimeWarning, match="fork"):
        (file,) = _OPEN_FILES
        if not (worker := os.fork()):
            os._exit(int(not file.closed))
        assert os.waitpid(worker, 0)[1] == 0 and not file.closed


def test_a_second_call_is_refused_within_one_process_too(runs, tmp_path):
    def nested(*_):
        rl.sweep(dqn_run, {"learning_rate": [1.0]}, 4, seeds=1, key=KEY, checkpoints=checkpoints)

    checkpoints = rl.Checkpoints(tmp_path)
    with pytest.raises(RuntimeError, match="in use by another job"):
        train(runs, 4, checkpoints=checkpoints, callbacks=nested)
