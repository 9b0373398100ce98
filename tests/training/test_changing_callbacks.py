"""Callbacks that hand back a changed run."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, assert_same, dqn_run, keys, train


def make(members=2):
    return eqx.filter_vmap(lambda key: dqn_run(key, Count()))(keys(members))


def double(run, history=None):
    return eqx.tree_at(lambda run: run.env.reward, run, replace_fn=lambda reward: 2 * reward)


@pytest.mark.parametrize(("members", "donate"), [(2, False), (2, True), (3, True)])
def test_a_curriculum_is_the_same_as_changing_the_run_between_calls(members, donate):
    seen, expected = [], make(members)
    callbacks = [double, lambda run, _: seen.append(float(run.env.reward[0]))]
    runs, history = train(make(members), 36, records=3, callbacks=callbacks, donate=donate)
    for _ in range(3):
        expected = double(train(expected, 12)[0])
    assert_same(runs, expected)
    assert seen == [2, 4, 8] and history.episode_return[0].tolist() == [3, 6, 12]


@pytest.mark.parametrize("donate", [False, True])
def test_a_reset_may_reuse_arrays_and_ends_a_divergence(donate):
    first = make().agent.q_network

    def reset(run, history):
        if history.steps.shape[-1] == 1:
            return eqx.tree_at(lambda run: run.agent.gamma, run, jnp.array([0.9, np.nan]))
        agent = eqx.filter_vmap(lambda x: rl.DQN(x, n_steps=(1, 3), target_period=4))(first)
        networks = lambda agent: (agent.q_network, agent.target_network)  # noqa: E731
        return eqx.tree_at(lambda run: run.agent, run, eqx.tree_at(networks, agent, (first, first)))

    runs, history = train(make(), 80, records=4, callbacks=reset, donate=donate)
    assert_same(runs.agent.q_network, first)
    assert history.diverged.tolist() == [[False] * 4, [False, True, False, False]]


@pytest.mark.parametrize("every_steps", [12, 1000])
def test_a_resumed_call_makes_each_change_once(tmp_path, every_steps):
    def call(*more):
        checkpoints = rl.Checkpoints(tmp_path, every_steps=every_steps)
        return train(make(), 36, records=3, callbacks=[double, *more], checkpoints=checkpoints)[0]

    assert call(lambda run, _: bool(run.steps[0] == 24)).env.reward.tolist() == [4, 4]
    for _ in range(2):
        assert_same(call(), train(make(), 36, records=3, callbacks=double)[0])


def test_a_change_that_cannot_be_followed_is_refused_and_loses_nothing(tmp_path):
    longer = lambda run, _: eqx.tree_at(lambda run: run.env, run, rl.stack([Count(5)] * 2))  # noqa: E731
    with pytest.raises(ValueError, match=r"`run\.env\.length` from 3 to 5") as caught:
        train(make(), 24, records=2, callbacks=longer, checkpoints=rl.Checkpoints(tmp_path))
    assert_same(caught.value.run, train(make(), 12)[0])
    assert train(make(), 32, records=2, callbacks=longer)[0].env.length == 5
    with pytest.raises(ValueError, match="other members, steps"):
        train(make(), 12, callbacks=lambda run, _: dqn_run(KEY, Count()))
    for answer in [lambda x: x.agent, lambda x: (x, True), lambda x: x.env, lambda x: {"run": x}]:
        with pytest.raises(TypeError, match=r"cannot be applied.*the whole run"):
            train(make(), 4, callbacks=lambda run, _, answer=answer: answer(run))
