import os
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.training._history import columns_of

from ..helpers import KEY, assert_same, dqn_run, keys, stopped_by, train


class Crash(Exception):
    pass


@pytest.fixture(scope="module")
def runs():
    return eqx.filter_vmap(dqn_run)(keys(2))


def assert_same_course(a, b):
    """Two results of `train` have the same bits, in their runs and their histories."""
    assert_same(a[0], b[0])
    assert columns_of(a[1]).keys() == columns_of(b[1]).keys()
    assert_same(columns_of(a[1]), columns_of(b[1]))


def crash_at(steps):
    def callback(run, history):
        if history.steps.max() >= steps:
            raise Crash

    return callback


def steps_saved(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.glob("*.safetensors"))


def test_it_keeps_the_last_few_and_one_at_the_end(runs, tmp_path):
    checkpoints = rl.Checkpoints(tmp_path / "new" / "folder", every_steps=30, keep=3)
    assert checkpoints.latest() is None
    result = train(runs, 99, records=3, checkpoints=checkpoints)
    assert steps_saved(checkpoints.folder) == [60, 92, 100]
    assert_same_course(result, train(runs, 99, records=3))
    assert_same(rl.load(checkpoints.latest(), runs), result[0])
    assert_same(rl.load(checkpoints.latest(), dqn_run(KEY), member=1), rl.member(result[0], 1))


@pytest.mark.parametrize("donate", [False, True])
def test_the_same_call_resumes_between_two_records(runs, tmp_path, donate):
    def call(**settings):
        score = lambda run: run.agent.q_network.mlp.layers[0].weight  # noqa: E731
        fresh = train(runs, 0)[0]
        return train(fresh, 200, records=4, evaluate=score, donate=donate, **settings)

    checkpoints, seen = rl.Checkpoints(tmp_path, every_steps=72), []
    with pytest.raises(Crash):
        call(checkpoints=checkpoints, callbacks=crash_at(100))
    assert steps_saved(tmp_path) == [72, 100]
    checkpoints.latest().unlink()  # As if the process had been killed instead.
    resumed = call(checkpoints=checkpoints, callbacks=lambda _, h: seen.append(h.steps[0].tolist()))
    assert seen[0] == [48, 100]
    assert_same_course(resumed, call())
    assert_same_course(call(checkpoints=checkpoints), resumed)


def test_a_call_that_a_callback_stopped_stops_there_again(runs, tmp_path):
    settings = {"records": 5, "callbacks": lambda _, history: history.steps.max() >= 40}
    for _ in range(2):
        stopped = train(runs, 100, checkpoints=rl.Checkpoints(tmp_path), **settings)
        assert_same_course(stopped, train(runs, 100, **settings))


def test_more_steps_go_on_from_the_start_or_from_the_result(runs, tmp_path):
    checkpoints = rl.Checkpoints(tmp_path)
    train(runs, 38, records=1, checkpoints=checkpoints)
    longer, history = train(runs, 78, records=1, checkpoints=checkpoints)
    longest, history = train(longer, 22, records=1, checkpoints=checkpoints)
    assert history.steps[0].tolist() == [40, 80, 100]
    assert_same(longest, train(runs, 100)[0])
    assert_same(train(runs, 100, checkpoints=checkpoints)[0], longest)


def test_ctrl_c_saves_and_leaves_no_trace_in_the_resumed_history(runs, tmp_path, monkeypatch):
    replace, checkpoints = os.replace, rl.Checkpoints(tmp_path, every_steps=24)

    def interrupted(*paths):
        signal.raise_signal(signal.SIGINT)
        replace(*paths)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", interrupted)
        settings = {"records": 2, "checkpoints": checkpoints}
        _, history = stopped_by(KeyboardInterrupt, train, runs, 100, **settings)
    signal.signal(signal.SIGINT, before)
    assert history.steps[0].tolist() == steps_saved(tmp_path) == [24]
    resumed = train(runs, 100, records=2, checkpoints=checkpoints)
    assert_same_course(resumed, train(runs, 100, records=2))


def test_time_alone_brings_checkpoints(runs, tmp_path):
    train(runs, 12, checkpoints=rl.Checkpoints(tmp_path, every_seconds=0))
    assert steps_saved(tmp_path) == [4, 8, 12]


@pytest.mark.parametrize("donate", [False, True])
def test_it_falls_back_on_the_newest_whole_checkpoint(runs, tmp_path, donate):
    checkpoints = rl.Checkpoints(tmp_path, every_steps=20)
    expected = train(runs, 100, records=3, checkpoints=checkpoints)
    flipped, cut = sorted(tmp_path.iterdir())[1:]
    cut.write_bytes(cut.read_bytes()[:-1])
    data = bytearray(flipped.read_bytes())
    data[-5000] ^= 1
    flipped.write_bytes(data)
    (tmp_path / ".step-000000000120.safetensors.0.unfinished").touch()
    with pytest.warns(UserWarning, match="Resuming from step-0+60.*(is cut short|its checksum)"):
        resumed = train(train(runs, 0)[0], 100, records=3, checkpoints=checkpoints, donate=donate)
    assert_same_course(resumed, expected)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == 2 * [".damaged"] + 3 * [
        ".safetensors"
    ]


def test_a_failed_write_loses_neither_the_run_nor_the_earlier_checkpoint(
    runs, tmp_path, monkeypatch
):
    def full(_):
        raise OSError("No space left on device")

    checkpoints = rl.Checkpoints(tmp_path, every_steps=20, keep=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        fill = lambda *_: patch.setattr(os, "fsync", full)  # noqa: E731
        train(runs, 100, records=5, checkpoints=checkpoints, callbacks=fill)
    assert caught.value.run.steps.tolist() == [40, 40] and len(list(tmp_path.iterdir())) == 1
    assert_same(rl.load(checkpoints.latest(), runs), train(runs, 20)[0])


def test_checkpoints_of_another_call_are_refused_and_nothing_is_lost(runs, tmp_path):
    checkpoints = rl.Checkpoints(tmp_path)
    train(runs, 40, checkpoints=checkpoints)
    faster = eqx.tree_at(lambda run: run.agent.learning_rate, runs, jnp.array([1e-3, 0.5]))
    weight = lambda run: run.agent.q_network.mlp.layers[0].weight  # noqa: E731
    for run, steps, settings, message in [
        (eqx.tree_at(weight, runs, 2 * weight(runs)), 40, {}, "another experiment.*0.weight`"),
        (faster, 40, {}, "another experiment.*learning_rate` was 0.001, but this run has 0.5"),
        (eqx.filter_vmap(dqn_run)(keys(2, seed=1)), 40, {}, "another experiment.*`key` was"),
        (rl.member(runs, 0), 40, {}, r"the run does not match.*float32\[2, "),
        (runs, 20, {}, "has made 40 steps, but this call ends at 20"),
        (runs, 40, {"evaluate": lambda run: run.steps}, "lacks `evaluation`"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(run, steps, checkpoints=checkpoints, donate=True, **settings)
        assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(run))
    rl.save(checkpoints.latest(), runs)
    with pytest.raises(ValueError, match="has no history to resume"):
        train(runs, 40, checkpoints=checkpoints)
    checkpoints.latest().write_bytes(b"")
    with pytest.raises(ValueError, match=r"No checkpoint in .* is whole"):
        train(runs, 40, checkpoints=checkpoints)


def test_bad_arguments_are_refused_before_training(runs, tmp_path, without_type_checks):
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: train(runs, 8, checkpoints=tmp_path), r"rl\.Checkpoints\(folder\)"),
        (lambda: train(runs, 8, checkpoints=rl.Checkpoints(tmp_path / "file")), "name another"),
        (lambda: rl.Checkpoints(tmp_path, keep=0), "`keep` must be at least 1"),
        (lambda: rl.Checkpoints(tmp_path, every_seconds=np.nan), "must be at least 0"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            call()


def test_a_gymnasium_run_resumes_its_agent_buffer_and_history(tmp_path):
    def call(steps, **settings):
        env = rl.GymnasiumEnv("CartPole-v1")
        run = rl.presets.dqn(env, hidden=(8,), capacity=64, batch_size=8, warmup_steps=8, key=KEY)
        return train(run, steps, records=2, **settings)

    checkpoints = rl.Checkpoints(tmp_path, every_steps=15)
    with pytest.raises(Crash):
        call(20, checkpoints=checkpoints, callbacks=crash_at(20))
    first, history = call(20, checkpoints=checkpoints)
    assert_same_course((first, history), call(20))
    resumed, longer = call(30, checkpoints=checkpoints)
    assert longer.steps.tolist() == [10, 20, 30]
    assert_same(longer.metrics["loss"][:2], history.metrics["loss"])
    assert resumed.agent.updates == first.agent.updates + 10
    before, after = first.buffer._ring.items, resumed.buffer._ring.items
    assert_same(after.obs[:20], before.obs[:20])
    assert after.truncated[19] and not before.truncated[19]


def test_evaluation_is_recorded_and_changes_nothing_else(runs):
    def score(run):
        return rl.evaluate(run.agent, rl.member(run.env, 0), episodes=3, key=KEY)

    trained, history = train(runs, 80, records=2, evaluate=score)
    halfway, plain = train(runs, 40)
    expected = np.stack([np.asarray(score(run), float).mean(1) for run in (halfway, trained)], 1)
    np.testing.assert_array_equal(history.evaluation, expected)
    assert_same(trained, train(halfway, 40)[0])
    assert plain.evaluation is None
    with pytest.raises(ValueError, match=r"starts with the member axes \(2,\)") as caught:
        train(runs, 80, records=2, evaluate=lambda run: 1.0)
    assert_same(caught.value.run, halfway)
    assert np.isnan(caught.value.history.evaluation).all()
