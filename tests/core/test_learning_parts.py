import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl

from ..helpers import KEY, Table, dqn_run, train


def along(gradient):
    return lambda model: (jnp.sum(model * gradient), None)


@pytest.mark.parametrize(
    ("updates", "count", "expected"), [(100, 0, 1), (100, 50, 0.55), (100, 1000, 0.1), (0, 0, 0.1)]
)
def test_linear_schedule(updates, count, expected):
    assert rl.LinearSchedule(1, 0.1, updates)(count) == pytest.approx(expected)


def test_members_may_differ_in_the_length_of_a_schedule():
    values = jax.vmap(lambda updates: rl.LinearSchedule(1, 0, updates)(5))(jnp.array([10, 20]))
    np.testing.assert_allclose(values, [0.5, 0.75])


def test_learner_keeps_adams_moments():
    learner = rl.Learner(jnp.zeros(()), learning_rate=0.1)
    with jax.numpy_dtype_promotion("strict"):
        learner, _ = learner.step(along(1.0))
        learner, _ = learner.step(along(-1.0))
    assert learner.model == pytest.approx(-0.094737, abs=2e-6) and learner.updates == 2


def test_learner_follows_a_schedule_and_returns_the_aux():
    schedule = rl.LinearSchedule(1, 0, 2)
    learner = rl.Learner(jnp.zeros(()), learning_rate=schedule, optimizer=optax.sgd)
    for _ in range(3):
        learner, aux = learner.step(lambda model, slope: (slope * model, model), 2.0)
    assert learner.model == aux == -3


def test_each_member_clips_its_own_gradient():
    def step(gradient):
        learner = rl.Learner(jnp.zeros(2), learning_rate=1, optimizer=optax.sgd, max_grad_norm=1)
        return learner.apply(gradient).model

    moved = jax.vmap(step)(jnp.array([[3, 4], [0.3, 0.4], [0, 0]]))
    np.testing.assert_allclose(moved, [[-0.6, -0.8], [-0.3, -0.4], [0, 0]], rtol=1e-6)


def test_a_finished_optimizer_gets_the_right_form():
    with pytest.raises(TypeError, match=r"optimizer=optax\.adam"):
        rl.Learner(jnp.zeros(2), optimizer=optax.adam(0.1))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tau": 0.5}, [0.5, 1.25, 2.125, 3.0625]),
        ({"period": 3}, [0, 0, 3, 3]),
        ({"tau": 0.5, "period": 2}, [0, 1, 1, 2.5]),
    ],
)
def test_target_tracks(settings, expected):
    target, seen = rl.Target(jnp.zeros(()), **settings), []
    for online in range(1, 5):
        target = target.track(jnp.float32(online))
        seen.append(float(target.model))
    assert seen == expected


def test_donating_a_learner_and_its_target_leaves_the_model_alone():
    model = jnp.ones(3)
    eqx.filter_jit(lambda x: x, donate="all")((rl.Learner(model), rl.Target(model)))
    assert model.tolist() == [1, 1, 1]


def test_an_injected_rate_follows_the_schedule():
    optimizer, rate = optax.inject_hyperparams(optax.sgd), rl.LinearSchedule(1, 0, 1)
    learner = rl.Learner(jnp.zeros(()), learning_rate=rate, optimizer=optimizer)
    for _ in range(3):
        learner, _ = learner.step(along(1.0))
    assert learner.model == -1


def test_an_optimizer_that_reads_its_rate_at_the_start_gets_it():
    learner = rl.Learner(jnp.zeros(()), learning_rate=0.5, optimizer=optax.rprop)
    plain, params = optax.rprop(0.5), jnp.zeros(())
    state = plain.init(params)
    for _ in range(3):
        change, state = plain.update(jnp.ones(()), state)
        learner, params = learner.apply(jnp.ones(())), params + change
    assert learner.model == params <= -1
    with pytest.raises(ValueError, match="a schedule would have no effect"):
        rl.Learner(params, learning_rate=rl.LinearSchedule(1, 0, 9), optimizer=optax.rprop)


@pytest.mark.parametrize("make", [rl.Learner, rl.DQN, rl.PQN])
def test_an_agents_optimizer_starts_at_the_agents_rate(make):
    agent = make(Table([[0, 0]]), learning_rate=0.375, optimizer=optax.rprop)
    assert any(x.shape == (1, 2) and (x == 0.375).all() for x in jax.tree.leaves(agent))


@pytest.mark.parametrize("optimizer", [optax.lbfgs, optax.polyak_sgd])
def test_an_optimizer_that_needs_the_loss_is_refused_at_once(optimizer):
    with pytest.raises(TypeError, match=r"needs more than gradients.*choose another"):
        rl.Learner(jnp.zeros(2), optimizer=optimizer)


@pytest.mark.parametrize(
    "schedule", [rl.LinearSchedule(0.1, 0, 5), optax.cosine_decay_schedule(0.1, 5)]
)
def test_a_call_that_would_outlast_its_schedule_is_refused_at_once(schedule):
    """The first update comes with step 16, and each further one after 4."""
    with pytest.raises(ValueError, match=r"schedule is at 0.*a new `learning_rate`") as caught:
        train(dqn_run(KEY, learning_rate=schedule), 100)
    assert not hasattr(caught.value, "run")
    run, _ = train(dqn_run(KEY, learning_rate=schedule), 32)
    assert run.agent.updates == 5
    with pytest.raises(ValueError, match="schedule is at 0"):
        train(run, 4)


def test_a_recipe_is_refused_more_steps_than_it_was_built_for():
    run = rl.presets.ppo_mujoco(rl.GymnaxEnv("Pendulum-v1"), key=KEY)
    with pytest.raises(ValueError, match=r"ends at update 1,465.*takes `steps=`"):
        train(run, 3_000_000)


def test_a_network_that_was_cast_after_its_agent_was_built_is_refused():
    def to_16_bits(network):
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), network)

    run = eqx.tree_at(lambda run: run.agent.q_network, dqn_run(KEY), replace_fn=to_16_bits)
    with pytest.raises(TypeError, match="Cast the network first"):
        train(run, 4)
