"""Runs go to other processes, and equal ones share their compilations."""

import pickle

import equinox as eqx
import jax
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_same, dqn_run, train
from ..test_contract import PRESETS, make


@pytest.mark.parametrize("name", [*PRESETS, "team"])
def test_a_run_comes_back_from_a_pickle_as_the_same_tree(name):
    run = eqx.filter_eval_shape(lambda: make(name, optax.cosine_decay_schedule(0.1, 9), KEY))
    assert eqx.tree_equal(pickle.loads(pickle.dumps(run)), run)


@pytest.mark.slow
def test_equal_schedules_from_optax_compile_once_and_others_do_not(compilations):
    def trained(steps, through=lambda run: run):
        schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 2, steps)
        return train(through(dqn_run(KEY, learning_rate=schedule)), 60)[0]

    first = trained(50)
    compilations.clear()
    assert_same(trained(50), first)
    assert_same(trained(50, lambda run: pickle.loads(pickle.dumps(run))), first)
    assert not compilations
    assert jax.tree.structure(rl.stack([first, trained(50)])) == jax.tree.structure(first)
    assert not eqx.tree_equal(trained(9).agent.q_network, first.agent.q_network)
