"""Changing how an agent learns: a second loss, a wrapper, and the presets' optimisers."""

import ast
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import (
    KEY,
    Aim,
    Count,
    Duet,
    Table,
    assert_same,
    batch_of,
    keys,
    slow_for,
    train,
    window,
)
from ..test_contract import PRESETS, assert_all_weights_fell, pull_down


def test_an_auxiliary_loss_adds_its_gradient_and_is_reported():
    def aux_loss(q_network, transitions, key):
        return 3 * q_network.values[1, 0] * transitions.reward.mean()

    settings = {"learning_rate": 0.1, "optimizer": optax.sgd}
    network, batch = Table([[1, 2], [3, 4], [5, 6]]), batch_of(window([2.0]), window([4.0]))
    plain, _ = rl.DQN(network, **settings).update(batch, key=KEY)
    agent, info = rl.DQN(network, **settings, aux_loss=aux_loss).update(batch, key=KEY)
    change = agent.q_network.values - plain.q_network.values
    np.testing.assert_allclose(change, [[0, 0], [-0.9, 0], [0, 0]], atol=1e-6)
    assert info.aux_loss == 27


def preset(name, **settings):
    env, sizes = PRESETS[name]
    return getattr(rl.presets, name)(env(), hidden=(4,), **sizes | settings, key=KEY)


def inner(run):
    return run.agent.unwrapped


@pytest.mark.slow
def test_it_reaches_every_network_of_xqc_with_a_weight_for_each_member():
    """The contract checks all other agents. XQC's norms have arrays that no gradient moves."""
    plain = {"batch_norm": False, "weight_norm": False, "num_atoms": None}
    make = eqx.filter_vmap(lambda x: preset("xqc", aux_loss=eqx.Partial(pull_down, x), **plain))
    runs = eqx.filter_jit(make)(jnp.array([0.0, 1e6]))
    trained, history = train(runs, 16, records=1)
    assert_all_weights_fell(rl.member(runs, 1), rl.member(trained, 1))
    assert (history.metrics["aux_loss"][:, 0] != 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("aux_loss", "message"),
    [
        (lambda networks, steps, key: steps.reward, "one number.*take the mean"),
        (lambda networks, steps, key: networks(steps.obs).sum(), r"map it with `jax\.vmap`"),
        (lambda networks, steps: 0.0, r"`aux_loss\(networks, transitions, key\)`"),
    ],
)
def test_one_that_does_not_fit_is_refused_when_the_run_is_built(aux_loss, message):
    env = Count()
    network = rl.QNetwork(env.observation_space, env.action_space, key=KEY)
    with pytest.raises((TypeError, ValueError), match=message):
        rl.OnPolicyRun(rl.PQN(network, aux_loss=aux_loss), env, num_envs=2, horizon=4, key=KEY)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_reads_each_keyword_that_it_names_and_passes_on_the_others(name):
    (source,) = ast.parse(inspect.getsource(getattr(rl.presets, name))).body
    read = {x.id for x in ast.walk(source) if isinstance(x, ast.Name) and type(x.ctx) is ast.Load}
    assert {argument.arg for argument in source.args.kwonlyargs} <= read
    settings = {"optimizer": optax.sgd, "max_grad_norm": 0.25}
    settings |= {"update_period": 3} if "capacity" in PRESETS[name][1] else {}
    run = eqx.filter_eval_shape(preset, name, **settings)
    assert getattr(run, "update_period", 3) == 3
    assert inner(run).learner.optimizer is optax.sgd and run.agent.max_grad_norm is not None
    assert len(repr(run).splitlines()) < 25 and type(inner(run)).__name__ in repr(run)
    with pytest.raises(TypeError, match="unexpected keyword argument 'learning_rat'"):
        eqx.filter_eval_shape(preset, name, learning_rat=0.1)


class Unchanged(rl.AbstractAgentWrapper):
    pass


class Negated(rl.AbstractAgentWrapper):
    def transform(self, transitions):
        return eqx.tree_at(lambda steps: steps.reward, transitions, replace_fn=jnp.negative)


@pytest.mark.parametrize("name", slow_for(["dqn", "ppo", "apg"], "dqn".__ne__))
def test_a_wrapper_forwards_everything(name):
    run = preset(name)
    wrapped, _ = train(eqx.tree_at(lambda run: run.agent, run, replace_fn=Unchanged), 16)
    assert_same(wrapped.agent.agent, train(run, 16)[0].agent)
    assert wrapped.agent.gamma == run.agent.gamma and isinstance(wrapped.agent, Unchanged)


def team_run(wrap, replay, env=None):
    env = env or Duet()

    def make(key):
        network = rl.QNetwork(env.observation_space, env.action_space, hidden=(), key=key)
        return (rl.DQN if replay else rl.PQN)(network, learning_rate=0.1, epsilon=0.5)

    team = wrap(eqx.filter_vmap(make)(keys(2)))
    if not replay:
        return rl.OnPolicyRun(team, env, num_envs=4, horizon=4, key=KEY)
    buffers = rl.stack([rl.ReplayBuffer(rl.example_transition(env, team), 64, num_envs=4)] * 2)
    return rl.OffPolicyRun(team, env, buffers, batch_size=8, warmup_steps=8, key=KEY)


def test_a_wrapper_changes_what_a_team_learns_from():
    run, _ = train(team_run(lambda agents: Negated(rl.Team(agents)), replay=True), 320)
    assert run.agent.act(jnp.zeros(2, int), key=KEY, explore=False).tolist() == [1, 0]


class Scales(Duet):
    observation_space = property(lambda self: rl.Box(0, 1000, (1,)))

    def reset(self, *, key):
        return 0, jax.random.uniform(key, (2, 1)) * jnp.array([[1], [1000]])

    def step(self, state, action, *, key):
        return state, rl.Step(self.reset(key=key)[1], 1.0 * (action == jnp.arange(2)), True, False)


@pytest.mark.parametrize("replay", slow_for([False, True], bool))
def test_a_normalized_team_is_a_team_of_normalized_agents(replay):
    normalized = lambda agent: rl.Normalized(agent, Scales().observation_space)  # noqa: E731
    outside, _ = train(team_run(lambda x: normalized(rl.Team(x)), replay, Scales()), 64)
    inside, _ = train(
        team_run(lambda x: rl.Team(eqx.filter_vmap(normalized)(x)), replay, Scales()), 64
    )
    np.testing.assert_allclose(outside.agent._obs._moments[0].mean[:, 0], [0.5, 500], rtol=0.2)
    pairs = outside.agent.agent.agents.q_network, inside.agent.agents.agent.q_network
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), *pairs)


def test_a_run_shows_its_settings_in_a_few_lines():
    make = eqx.filter_vmap(
        lambda rate: rl.presets.td3(Aim(), learning_rate=rate, capacity=9, key=KEY)
    )
    text = " ".join(repr(eqx.filter_jit(make)(jnp.array([0.25, 0.5]))).split())
    for part in ("population_shape=(2,)", "learning_rate=0.25 to 0.5", "capacity=9", "steps=0"):
        assert part in text


def test_a_loss_that_closes_over_a_members_weight_is_refused():
    def make(weight):
        return rl.DQN(Table([[0]]), aux_loss=lambda *args: pull_down(weight, *args))

    with pytest.raises(TypeError, match=r"eqx\.Partial"):
        eqx.filter_vmap(make)(jnp.ones(2))
