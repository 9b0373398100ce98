import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend._layout import Layout
from eqx_rl.runs import _chunk

from ..helpers import (
    KEY,
    QUICK,
    ROOT,
    Count,
    assert_close,
    assert_same,
    differ,
    dqn_run,
    keys,
    python,
    run_code,
    slow_for,
    train,
)


def make(key, learning_rate, gravity, warmup_steps):
    env = rl.GymnaxEnv("CartPole-v1", params={"gravity": gravity})
    return dqn_run(key, env, learning_rate=learning_rate, warmup_steps=warmup_steps)


@pytest.mark.parametrize("shape", slow_for([(4,), (5,), (3, 2)], lambda shape: shape != (5,)))
def test_members_match_the_same_runs_trained_alone(shape):
    n = np.prod(shape)
    settings = keys(n), jnp.linspace(1e-3, 1e-2, n), jnp.linspace(5, 15, n), 8 + 4 * jnp.arange(n)
    population = make
    for _ in shape:
        population = eqx.filter_vmap(population)
    runs = eqx.filter_jit(population)(*(x.reshape(shape) for x in settings))
    runs, history = train(runs, 120, records=4, donate=True)
    assert runs.population_shape == shape and history.episode_return.shape == (*shape, 4)
    returns = rl.evaluate(runs.agent, runs.env, episodes=3, key=KEY, env_per_member=True)
    for i, index in enumerate(np.ndindex(shape)):
        alone, own_history = train(eqx.filter_jit(make)(*(x[i] for x in settings)), 120, records=4)
        assert_close(rl.member(runs, index), alone)
        assert_close(history.episode_return[index], own_history.episode_return)
        assert_close(returns[index], rl.evaluate(alone.agent, alone.env, episodes=3, key=KEY))
    assert differ(rl.member(runs.buffer, 0), rl.member(runs.buffer, 1))
    if shape == (4,):
        assert len(runs.agent.gamma.sharding.device_set) == len(jax.devices())


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.slow
def test_other_numbers_of_devices(devices):
    test = f"{__file__}::test_members_match_the_same_runs_trained_alone"
    settings = {"TEST_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    output = python("-m", "pytest", "-q", "-m", "not exhaustive", test, **settings)
    assert "3 passed" in output


@pytest.mark.slow
def test_runs_of_different_ages_train_together():
    young, old = dqn_run(KEY), train(dqn_run(KEY), 40)[0]
    both, history = train(rl.stack([young, old]), 24)
    assert history.steps[:, -1].tolist() == [24, 64]
    assert_close(rl.member(both, 0), train(young, 24)[0])
    assert_close(rl.member(both, 1), train(old, 24)[0])


def test_asking_for_devices_too_late_says_so():
    with pytest.raises(RuntimeError, match="first"):
        rl.use_cpu_cores(7)


def test_evaluate_sums_exactly_one_episode():
    returns = rl.evaluate(lambda obs, key: 0, Count(3, reward=2), episodes=5.0, key=KEY)
    assert returns.tolist() == [6] * 5


def test_evaluate_resets_once_and_never_steps_beyond_the_end_of_an_episode():
    starts, stepped = [], []

    class Watched(Count):
        def reset(self, *, key):
            state = 3 * super().reset(key=key)[0]
            jax.debug.callback(lambda x: starts.append(x.item()), state)
            return state, state

        def step(self, state, action, *, key):
            jax.debug.callback(lambda x: stepped.append(x.item()), state)
            return super().step(state, action, key=key)

    returns = rl.evaluate(lambda obs, key: 0, Watched(3), episodes=16, key=KEY)
    jax.effects_barrier()
    assert set(returns.tolist()) == {1, 2, 3}
    assert len(starts) == 16 and max(stepped) < 3


def test_evaluate_gives_members_the_same_episodes_and_does_not_explore():
    env = rl.GymnaxEnv("CartPole-v1")
    agent = dqn_run(KEY).agent
    agents = rl.stack([agent] * 3)
    greedy = rl.evaluate(lambda obs, key: agent.q_network(obs).argmax(), env, episodes=16, key=KEY)
    assert len(np.unique(greedy)) > 1
    for evaluate in (rl.evaluate, eqx.filter_jit(rl.evaluate)):
        assert evaluate(agents, env, episodes=16, key=KEY).tolist() == [greedy.tolist()] * 3


def test_evaluate_does_not_hang_on_an_endless_episode():
    with pytest.raises(RuntimeError, match="TimeLimit"):
        rl.evaluate(lambda obs, key: 0, Count(10**9), episodes=1, key=KEY)


@pytest.mark.slow
def test_everything_works_in_float64():
    output = run_code(
        """
        import eqx_rl as rl
        rl.use_cpu_cores(2)
        import equinox as eqx
        from tests.helpers import KEY, QUICK, Count, dqn_run, keys, train

        for name in ["Pendulum-v1", "MountainCarContinuous-v0", "MountainCar-v0", "Acrobot-v1"]:
            rl.check_env(rl.GymnaxEnv(name), steps=5)
        for env in [rl.GymnaxEnv("CartPole-v1"), rl.TimeLimit(Count(), 2)]:
            runs, history = train(eqx.filter_vmap(lambda key: dqn_run(key, env))(keys(3)), 100)
            returns = rl.evaluate(runs.agent, env, episodes=2, key=KEY)
            weight = runs.agent.q_network.mlp.layers[0].weight
            print(returns.dtype, weight.dtype, history.diverged.any(), (returns > 0).all())
        """,
        JAX_ENABLE_X64="1",
        **QUICK,
    )
    assert output.splitlines() == ["float64 float64 False True"] * 2


def test_a_diverged_member_that_never_finishes_spoils_no_other_evaluation():
    class Race(Count):
        action_space = property(lambda self: rl.Box(1, 2, (1,)))

        def step(self, state, action, *, key):
            return state + action, rl.Step(state, 1.0, state[0] > 3, False)

    spaces = Race().observation_space, Race().action_space
    actor = rl.DeterministicActor(*spaces, hidden=(), key=KEY)
    agent = rl.TD3(actor, rl.CriticEnsemble(*spaces, hidden=(), key=KEY))
    broken = eqx.tree_at(lambda a: a.actor.mlp.layers[0].bias, agent, jnp.array([jnp.nan]))
    returns = rl.evaluate(rl.stack([agent, broken]), Race(), episodes=1, key=KEY, max_steps=50)
    assert returns[0, 0] > 1 and np.isnan(returns[1, 0])


def test_a_population_of_environments_points_to_env_per_member():
    envs = rl.stack([rl.GymnaxEnv("CartPole-v1")] * 2)
    with pytest.raises(ValueError, match="env_per_member=True"):
        rl.evaluate(lambda obs, key: 0, envs, episodes=1, key=KEY)


@pytest.mark.slow
def test_large_agents_that_go_in_turn_match_themselves_alone():
    def make(key):
        return rl.presets.dqn(Count(), hidden=(300, 300), capacity=64, warmup_steps=16, key=key)

    runs = eqx.filter_jit(eqx.filter_vmap(make))(keys(3))
    assert _chunk.block_size(runs, Layout.of((3,))) == 1 or jax.default_backend() != "cpu"
    assert_close(rl.member(train(runs, 32)[0], 2), train(make(keys(3)[2]), 32)[0])


@pytest.mark.parametrize("block", [1, 2, 3, 4, 7])
def test_every_member_is_updated_once_whatever_the_block(block):
    layout = Layout.of((7 * jax.device_count(),))
    tree = {"x": jnp.arange(layout.members), "key": keys(layout.members)}

    def advance(member, amount):
        return {"x": member["x"] + amount, "key": jax.random.fold_in(member["key"], member["x"])}

    update = jax.jit(lambda tree: layout.update(advance, tree, jnp.array(100), block=block))
    assert_same(update(layout.place(tree, consume=False)), jax.vmap(advance, (0, None))(tree, 100))


@pytest.mark.slow
def test_a_large_population_goes_in_blocks_that_fit_the_cache(monkeypatch):
    runs = eqx.filter_jit(eqx.filter_vmap(dqn_run))(keys(26))
    one_agent = sum(leaf.nbytes for leaf in jax.tree.leaves(rl.member(runs.agent, 0)))
    monkeypatch.setattr(_chunk, "_CACHE_BYTES", 3 * one_agent)
    on_cpus = Layout((26,), tuple(jax.devices("cpu")[:2]))
    assert _chunk.block_size(runs, on_cpus) == 3
    trained, history = train(runs, 120, records=4)
    for i in (0, 11, 12, 25):
        alone, own_history = train(dqn_run(keys(26)[i]), 120, records=4)
        assert_close(rl.member(trained, i), alone)
        assert_close(history.metrics["loss"][i], own_history.metrics["loss"])


class Goal(Count):
    """Pays minus the distance to a goal of any shape."""

    def step(self, state, action, *, key):
        state, step = Count.step(self, state, action, key=key)
        return state, eqx.tree_at(lambda s: s.reward, step, -jnp.sqrt((self.reward**2).sum()))


@pytest.mark.slow
def test_so_does_one_that_could_pass_for_a_single_environment():
    runs = jax.vmap(lambda goal: dqn_run(KEY, Goal(5, reward=goal)))(jnp.arange(1.0, 4))
    with pytest.raises(ValueError, match=r"population of environments.*env_per_member=True"):
        rl.evaluate(runs.agent, runs.env, episodes=1, key=KEY)
    returns = rl.evaluate(runs.agent, runs.env, episodes=1, key=KEY, env_per_member=True)
    assert returns.tolist() == [[-5], [-10], [-15]]
    shared = Goal(5, reward=[0, 3, 4])
    returns = rl.evaluate(runs.agent, shared, episodes=1, key=KEY, env_per_member=False)
    assert returns.tolist() == [[-25]] * 3


def test_memory_is_checked_against_each_devices_own(monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 2**20}

    monkeypatch.setattr(jax, "local_devices", lambda: [Card(), Card()])
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert rl.ReplayBuffer(np.zeros(256, np.float32), 900).capacity == 900
    with pytest.raises(MemoryError, match="one device has only"):
        rl.ReplayBuffer(np.zeros(256, np.float32), 1500)


def test_the_manual_says_that_with_rbg_keys_a_member_differs_from_itself_alone():
    rbg = jax.random.split(jax.random.key(0, impl="rbg"))
    assert differ(rl.member(eqx.filter_vmap(dqn_run)(rbg), 1), dqn_run(rbg[1]))
    assert "with `rbg` keys" in (ROOT / "docs/guides/populations.md").read_text(encoding="utf-8")
