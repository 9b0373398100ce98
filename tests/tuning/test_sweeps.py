import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.training._history import columns_of
from eqx_rl.tuning import _blocks, _sweep

from ..helpers import KEY, Count, assert_close, assert_same, dqn_run, train

SETTINGS = {"learning_rate": [1e-3, 1e-2, 3e-2]}


def make(*, key, **setting):
    return dqn_run(key, **setting)


def sweep(settings=SETTINGS, steps=60, make=make, **options):
    options = {"seeds": 2, "key": KEY, "progress": False, "records": 3} | options
    return rl.sweep(make, settings, steps, **options)


def test_a_grid_has_every_combination():
    settings = rl.grid(a=[1, 2], b=jnp.array([0.5, 1.5, 2.5]), c=7)
    expected = {"a": [1, 1, 1, 2, 2, 2], "b": [0.5, 1.5, 2.5] * 2, "c": [7] * 6}
    assert {name: x.tolist() for name, x in settings.items()} == expected


def test_random_draws_follow_their_distributions_independently():
    ranges = {"uniform": {"a": (2, 6)}, "log_uniform": {"b": (1e-4, 1)}, "choice": {"c": [3, 5, 9]}}
    drawn = rl.random_draw(4000, key=KEY, **ranges)
    quartiles = np.linspace(0, 1, 5)
    np.testing.assert_allclose(np.quantile(drawn["a"], quartiles), [2, 3, 4, 5, 6], atol=0.1)
    np.testing.assert_allclose(np.log10(np.quantile(drawn["b"], quartiles)), range(-4, 1), atol=0.1)
    np.testing.assert_allclose([(drawn["c"] == x).mean() for x in (3, 5, 9)], 1 / 3, atol=0.03)
    assert abs(np.corrcoef(drawn["a"], np.log(drawn["b"]))[0, 1]) < 0.05
    assert_same(rl.random_draw(4000, choice=ranges["choice"], key=KEY)["c"], drawn["c"])


def test_each_member_is_its_setting_and_seed_trained_alone():
    agents, history = sweep(evaluate=lambda runs: 2 * runs.agent.learning_rate)
    assert agents.population_shape == (3, 2) and history.steps.shape == (3, 2, 3)
    assert history.settings["learning_rate"][:, 1, -1].tolist() == SETTINGS["learning_rate"]
    assert_close(history.evaluation, 2 * history.settings["learning_rate"])
    for i, j in [(0, 1), (2, 0)]:
        run = make(key=jr.split(KEY, 2)[j], learning_rate=SETTINGS["learning_rate"][i])
        alone, own = train(run, 60, records=3)
        assert_close(rl.member(agents, (i, j)), alone.agent)
        assert_close(history.metrics["loss"][i, j], own.metrics["loss"])


@pytest.mark.slow
def test_what_does_not_fit_in_memory_goes_in_blocks_that_compile_once(monkeypatch, compilations):
    agents, history = sweep()
    one = _blocks.tree_bytes(eqx.filter_eval_shape(make, key=KEY, learning_rate=0.1))
    monkeypatch.setattr(_blocks, "device_bytes", lambda: 10 * one)
    compilations.clear()
    seen = []
    blocked, blocked_history = sweep(evaluate=lambda runs: seen.append(runs.steps) or runs.steps)
    size = 3 if jax.device_count() == 1 else 2  # Three fit, and the devices share a block evenly.
    assert [steps.tolist() for steps in seen] == [[n] * size for n in (20, 40, 60)] * (6 // size)
    assert compilations.count("jit(advance)") <= 1 and compilations.count("jit(_build_placed)") <= 1
    assert_close(blocked, agents)
    assert_close(blocked_history.metrics, history.metrics)


def test_a_last_short_block_is_filled_up_and_divergence_is_named_by_setting_and_seed():
    settings = rl.grid(learning_rate=[1e-3, 2e-3, 1e30], capacity=200)
    with pytest.warns(RuntimeWarning, match=r"Members \[\(2, 0\)\] diverged"):
        agents, _ = sweep(settings, seeds=1, block_size=2)
    assert_close(agents.learning_rate, np.float32([[1e-3], [2e-3], [1e30]]))


@pytest.mark.slow
def test_ctrl_c_keeps_all_so_far_and_the_same_call_resumes(tmp_path):
    calls = []

    def score(runs):
        calls.append(1)
        if len(calls) == 5:
            signal.default_int_handler(signal.SIGINT, None)
        return runs.steps

    options = {"evaluate": score, "checkpoints": rl.Checkpoints(tmp_path)}
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(block_size=2, **options)
    ((_, finished),), history = caught.value.finished, caught.value.history
    assert finished.steps[0].tolist() == [20, 40, 60] and not finished.interrupted
    assert history.steps[0].tolist() == [20, 40] and history.interrupted
    agents, history = sweep(**options)
    assert len(calls) == 5 + 2 + 3
    expected, whole = sweep(block_size=2, evaluate=score)
    assert_same((agents, columns_of(history)), (expected, columns_of(whole)))


def test_make_may_define_functions_and_build_less_for_a_plain_zero():
    def make(key, dropout):
        network = rl.MLP(1, 2, hidden=(2,), activation=lambda x: x, dropout=dropout, key=key)
        buffer = rl.ReplayBuffer(rl.example_transition(Count()), 8)
        return rl.OffPolicyRun(
            rl.DQN(network), Count(), buffer, batch_size=1, warmup_steps=0, key=key
        )

    assert _sweep._example_run(make, rl.grid(dropout=[0.0, 0.5]), KEY).population_shape == ()


def test_bad_sweeps_are_refused(without_type_checks):
    for call, message in [
        (lambda: rl.grid(hidden=[(8,), (8, 8)]), "one sweep for each"),
        (lambda: rl.grid(rate=[]), "`rate` must be a list of numbers"),
        (lambda: rl.random_draw(2, log_uniform={"a": (0, 1)}, key=KEY), "positive bounds"),
        (lambda: rl.random_draw(2, uniform={"a": (1, 2, 3)}, key=KEY), "needs finite bounds"),
        (lambda: rl.random_draw(2, uniform={"a": (0, 1)}, choice={"a": 1}, key=KEY), "two dist"),
        (lambda: sweep({}), "at least one name"),
        (lambda: sweep({"a": [1, 2], "b": [1]}), r"rl\.grid"),
        (lambda: sweep({"learning_rate": [0.1, -1, 0.2]}), "must be at least 0, got -1"),
        (lambda: sweep({"capacity": [100, 200]}), "capacity` is 100 for one setting and 200"),
        (lambda: sweep(make=lambda **setting: make(**setting).agent), "one run.*a DQN"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 3_000_000_000], "holds 3000000000, which does not fit JAX's int32"),
        ([1.0, 1e39], "does not fit JAX's float32"),
        ([0.99999999, 0.999999999], "one number in float32"),
    ],
)
def test_a_setting_that_32_bits_would_change_is_refused(values, message):
    with pytest.raises(ValueError, match=f"`reward`.*{message}"):
        sweep({"reward": values}, make=lambda key, reward: dqn_run(key, Count(reward=reward)))
