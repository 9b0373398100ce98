"""Several devices that share one member's work must do what one does."""

import re

import equinox as eqx
import jax
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.runs import _chunk, _engine

from ..helpers import KEY, QUICK, Aim, assert_close, assert_same, differ, run_code, slow_for, train

pytestmark = pytest.mark.skipif(jax.device_count() % 2, reason="needs pairs of devices")
SMALL = {"hidden": (8,), "num_envs": 4}
REPLAY = SMALL | {"capacity": 100, "batch_size": 12, "warmup_steps": 8}
EPOCHS = SMALL | {"horizon": 6, "num_epochs": 2, "num_minibatches": 2}
SEQUENCES = {"batch_size": 4, "sequence_length": 3, "burn_in": 1}


def with_batch_norm(key):
    env = rl.GymnaxEnv("CartPole-v1")
    network = rl.QNetwork(env.observation_space, env.action_space, body=rl.BatchNorm(4), key=key)
    buffer = rl.ReplayBuffer(rl.example_transition(env), 100, num_envs=1)
    return rl.OffPolicyRun(rl.DQN(network), env, buffer, batch_size=12, warmup_steps=20, key=key)


MAKERS = {
    "ppo": lambda key: rl.presets.ppo(rl.GymnaxEnv("CartPole-v1"), **EPOCHS, key=key),
    "dqn": lambda key: rl.presets.dqn(
        rl.GymnaxEnv("CartPole-v1"), **REPLAY, dueling=False, key=key
    ),
    "sac": lambda key: rl.presets.sac(rl.GymnaxEnv("Pendulum-v1"), **REPLAY, key=key),
    "apg": lambda key: rl.presets.apg(rl.GymnaxEnv("Pendulum-v1"), **SMALL, horizon=6, key=key),
    "recurrent ppo": lambda key: rl.presets.ppo(
        rl.GymnaxEnv("CartPole-v1"), **EPOCHS, recurrent=True, key=key
    ),
    "recurrent dqn": lambda key: rl.presets.dqn(
        rl.GymnaxEnv("CartPole-v1"), **REPLAY | SEQUENCES, recurrent=True, key=key
    ),
    "batch norm": with_batch_norm,
}


@pytest.mark.parametrize("name", slow_for(MAKERS, lambda name: name != "ppo"))
def test_the_work_is_split_and_the_result_is_one_devices(name, monkeypatch):
    run, programs = eqx.filter_jit(MAKERS[name])(KEY), []
    alone, expected = train(run, 48, records=2)
    advance = _engine.tuned_jit(_chunk.advance, donate="all-except-first")

    def watched(*args):
        programs[:] = programs or [advance.lower(*args).compile().compiled.as_text()]
        return advance(*args)

    monkeypatch.setattr(_engine, "tuned_jit", lambda *args, **kwargs: watched)
    shared, history = train(run, 48, records=2, data_devices=2)
    assert_close(shared, alone)
    assert differ(shared.agent, run.agent)
    for metric, values in expected.metrics.items():
        np.testing.assert_allclose(history.metrics[metric], values, rtol=1e-3, atol=1e-5)
    if name != "apg":  # Each device has 6 of the 12 samples in the network's output.
        assert re.search(r"f32\[(2,)?6,[28]\]\S* dot", programs[0])
    assert " all-reduce(" in programs[0]


@pytest.mark.slow
def test_it_resumes_on_other_devices_and_compiles_once(tmp_path, compilations):
    run, checkpoints = MAKERS["ppo"](KEY), rl.Checkpoints(tmp_path)
    whole, _ = train(run, 144, data_devices=2)
    train(run, 48, checkpoints=checkpoints, data_devices=2)
    assert_same(train(run, 144, checkpoints=checkpoints, data_devices=2)[0], whole)
    assert compilations.count("jit(advance)") <= 1
    assert_close(train(run, 168, checkpoints=checkpoints)[0], train(whole, 24)[0])
    assert rl.evaluate(whole.agent, whole.env, episodes=2, key=KEY).min() > 5


@pytest.mark.slow
def test_on_gymnasium():
    def trained(**devices):
        env = rl.GymnasiumEnv("CartPole-v1", num_envs=4)
        return train(rl.presets.ppo(env, **EPOCHS, key=KEY), 72, **devices)[0].agent

    assert_close(trained(data_devices=2), trained())


@pytest.mark.slow
def test_with_members_sweeps_and_pbt_on_four_devices():
    code = """
        import eqx_rl as rl
        rl.use_cpu_cores(4)
        from tests.backend.test_data_devices import *
        from tests.helpers import keys

        runs = eqx.filter_jit(eqx.filter_vmap(MAKERS["ppo"]))(keys(3))
        score = lambda runs, key: runs.agent.learning_rate + np.arange(3)
        pbt = rl.PBT({"agent.learning_rate": (0, 1)}, every_steps=24, score=score, key=KEY)
        shared, history = train(runs, 72, pbt=pbt, data_devices=2)
        assert_close(shared, train(runs, 72, pbt=pbt)[0])
        assert (history.parent[0] != 0).any()
        env = rl.GymnaxEnv("CartPole-v1")
        make = lambda key, gamma: rl.presets.ppo(env, **EPOCHS, gamma=gamma, key=key)
        swept = [
            rl.sweep(make, {"gamma": [0.5, 0.9]}, 48, seeds=1, key=KEY, data_devices=n)[0]
            for n in (1, 2)
        ]
        assert_close(*swept)
        runs = eqx.filter_jit(eqx.filter_vmap(guarded))(keys(2))
        with pytest.raises(NotImplementedError, match="several groups"):
            train(runs, 24, data_devices=2, donate=True)
        assert_close(train(runs, 24, data_devices=4)[0], train(runs, 24)[0])
    """
    run_code(code, **QUICK)


class Guarded(rl.AbstractEnv):
    observation_space, action_space = Aim.observation_space, Aim.action_space
    reset = Aim.reset

    def step(self, state, action, *, key):
        return Aim().step(state, eqx.error_if(action, action[0] < 0, "negative"), key=key)


def guarded(key):
    return rl.presets.ppo(Guarded(), **EPOCHS, key=key)


@pytest.mark.slow
def test_an_environment_may_check_its_actions():
    run = eqx.filter_jit(guarded)(KEY)
    assert_close(train(run, 24, data_devices=2)[0], train(run, 24)[0])


def test_sizes_that_do_not_divide_are_refused():
    env = rl.GymnaxEnv("CartPole-v1")
    for run, devices, message in [
        (rl.presets.dqn(env, **REPLAY | {"batch_size": 7}, key=KEY), 2, "`batch_size`, 7"),
        (rl.presets.pqn(env, **EPOCHS | {"num_envs": 3}, key=KEY), 2, "`num_envs`, 3"),
        (rl.presets.pqn(env, **EPOCHS | {"num_minibatches": 8}, key=KEY), 2, "minibatch, 3"),
        (rl.presets.pqn(env, **EPOCHS, key=KEY), 64, "must divide the number of devices"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(run, 8, data_devices=devices)
