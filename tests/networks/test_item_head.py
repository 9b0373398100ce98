"""Scoring each action from its own row of the observation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_close, train
from ..trained.scripts import Shelf


def masked(space, n=8):
    return rl.Masked(space, rl.Box(False, True, (n,), bool))


def test_each_action_gains_the_score_of_its_own_row():
    space = {"day": rl.Discrete(3), "size": rl.Box(0, 1, (8,)), "terms": rl.Box(0, 1, (8, 2))}
    network = rl.QNetwork(
        masked(space), rl.Discrete(8), hidden=(), num_atoms=2, dueling=True, key=KEY
    )
    generator = np.random.default_rng(0)
    head = jax.tree.map(lambda x: generator.normal(size=x.shape), network._item_head)
    obs = {"day": 1, "size": generator.random(8), "terms": generator.random((8, 2))}

    rows = np.column_stack([obs["size"], obs["terms"]])
    hidden = np.maximum(rows @ head.own.weight + head.own.bias + head.common.weight[1], 0)
    scores = hidden @ head.output.weight.T + head.output.bias
    changed = eqx.tree_at(lambda x: x._item_head, network, jax.tree.map(jnp.asarray, head))
    assert_close(changed(obs) - network(obs), np.float32(scores - scores.mean(0)), 1e-4)


@pytest.mark.parametrize(
    "space, n, settings",
    [
        (rl.Box(0, 1, (8,)), 8, {}),
        (masked(rl.Box(0, 1, (9,))), 8, {}),
        (masked(rl.Box(0, 1, (4,)), 4), 4, {}),
        (masked(rl.Box(0, 1, (8, 8, 2))), 8, {}),
        (masked([rl.Box(0, 1, (8,), privileged=True), rl.Box(0, 1, (2,))]), 8, {}),
        (masked(rl.Box(0, 1, (8,))), 8, {"body": jnp.tanh}),
        (masked(rl.Box(0, 1, (8,))), 8, {"encoder": jnp.tanh}),
    ],
)
def test_other_networks_have_no_such_head(space, n, settings):
    def build():
        return rl.CategoricalActor(space, rl.Discrete(n), **settings, key=KEY)

    assert eqx.filter_eval_shape(build)._item_head is None


@pytest.mark.slow
def test_ppo_soon_takes_the_best_item_and_so_does_its_saved_agent(tmp_path):
    run, _ = train(
        rl.presets.ppo(Shelf(), hidden=(), learning_rate=0.01, key=KEY), 4_096, records=1
    )
    rl.save(tmp_path / "agent.safetensors", run.agent)
    agent = rl.load(tmp_path / "agent.safetensors")
    assert rl.evaluate(agent, Shelf(), episodes=512, key=KEY).mean() > 0.87  # The best is 8 / 9.
