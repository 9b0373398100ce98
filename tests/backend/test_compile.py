"""The options that we give XLA change how fast a loop runs, and nothing else."""

import functools

import equinox as eqx
import jax
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend import _compile

from ..helpers import Lock, assert_close, keys, train


@pytest.fixture
def use_options(monkeypatch):
    def use(*groups):
        monkeypatch.setitem(_compile._OPTIONS, jax.default_backend(), groups)
        _compile.tuned_jit.cache_clear()

    yield use
    _compile.tuned_jit.cache_clear()


@pytest.mark.slow
def test_training_ends_alike_without_the_options(use_options, compilations, optimized):
    def make(key):
        sizes = {"hidden": (32,), "capacity": 1000, "batch_size": 32, "warmup_steps": 96}
        # At a constant rate, Adam jumps away now and then once the loss is near 0.
        rate = rl.LinearSchedule(0.01, 1e-5, 800)
        rule = {"n_steps": 1, "epsilon": 1.0, "learning_rate": rate, "target_period": 10}
        return rl.presets.dqn(Lock(), **sizes, **rule, key=key)

    runs = eqx.filter_jit(eqx.filter_vmap(make))(keys(2))
    early, _ = train(runs, 200)
    tuned, _ = train(early, 8000)
    use_options()
    compilations.clear()
    assert_close(train(runs, 200)[0], early)
    assert compilations
    # Rounding adds up over a long run, so there it is the known values that both must reach.
    for trained in (tuned, train(early, 8000)[0]):
        values = [rl.member(trained.agent, i).q_values(Lock().observe(0))[1:] for i in range(2)]
        np.testing.assert_allclose(values, [[0.99**2, 0.1]] * 2, atol=0.02)


def test_an_option_that_xla_does_not_know_is_left_out(use_options):
    use_options({"xla_no_such_option": True})
    assert _compile.tuned_jit(lambda x: 2 * x)(jax.numpy.ones(())) == 2


@pytest.mark.parametrize("in_file", [False, True])
def test_the_users_flags_win(use_options, monkeypatch, tmp_path, in_file):
    flags = "--xla_gpu_enable_command_buffer="
    (tmp_path / "flags").write_text(flags)
    use_options(*_compile._OPTIONS["gpu"])
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_file else flags)
    monkeypatch.setattr(_compile, "_are_accepted", lambda options: True)
    monkeypatch.setattr(eqx, "filter_jit", functools.partial)
    options = _compile.tuned_jit(abs).keywords["compiler_options"]
    assert options == {"xla_gpu_graph_min_graph_size": 1}
