"""What histories record about learning, and what `diagnose` makes of it."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.runs._jax_source import _count_steps
from eqx_rl.training._history import columns_of, from_columns

from ..helpers import KEY, Aim, Count, Lock, Table, batch_of, dqn_run, keys, recorded, train, window


def test_lengths_and_rewards_of_episodes_that_span_iterations():
    run = dqn_run(KEY, Count(7, reward=3.0))
    _, history = train(run, 4 * 20, records=4)
    np.testing.assert_array_equal(history.episode_length, [np.nan, 7, 7, 7])
    np.testing.assert_array_equal(history.step_reward, [3] * 4)
    assert {"episode_length", "grad_norm", "td_error"} <= set(history.to_pandas())


def test_counting_steps_agrees_with_a_loop():
    done = np.random.default_rng(0).random((9, 40)) < 0.2
    numbers, total = np.arange(1, 41), 0
    found = _count_steps(jnp.array(numbers), jnp.array(done))
    for ends in done:
        total += numbers[ends].sum()
        numbers = np.where(ends, 1, numbers + 1)
    np.testing.assert_array_equal(found[0], numbers)
    assert found[1] == total


def test_an_episode_whose_start_is_unknown_has_no_length():
    numbers, total = _count_steps(jnp.array([0, 0]), jnp.array([[True, False], [False, False]]))
    assert numbers.tolist() == [2, 0] and np.isnan(total)


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_lengths_on_gymnasium(name):
    sizes = {"capacity": 64, "warmup_steps": 999} if name == "dqn" else {"horizon": 16}
    run = getattr(rl.presets, name)(
        rl.GymnasiumEnv("CartPole-v1", num_envs=2), hidden=(), **sizes, key=KEY
    )
    _, history = train(run, 256, records=2)
    assert history.episodes.all()
    np.testing.assert_allclose(history.episode_length, history.episode_return, 1e-6)


def test_dqn_reports_its_error_and_its_gradient():
    agent = rl.DQN(Table([[1, 2], [3, 5]]), gamma=0.5, n_steps=1, huber_delta=9, max_grad_norm=0.1)
    _, info = agent.update(batch_of(window([-4]), window([2])), key=KEY)
    # The targets are -1.5 and 4.5, for a value of 1.
    assert (info.td_error, info.grad_norm, info.value_limit) == (3, 0.5, 8)


def test_ppo_reports_how_much_its_critic_explains():
    spaces = rl.Discrete(3), rl.Discrete(2)
    actor = rl.CategoricalActor(*spaces, hidden=(), key=KEY)
    agent = rl.PPO(actor, Table([0, 2, 0]), normalize_values=False, num_minibatches=1)
    extras = {"draw": jnp.zeros(2, int), "log_prob": jnp.zeros(2)}
    steps = window([1, 5], terminated=[0, 1], extras=extras)
    steps = eqx.tree_at(lambda x: x.obs, steps, jnp.array([0, 1]))
    _, info = agent.update(batch_of(steps).items, key=KEY)
    assert (info.value, info.td_error, info.explained_variance) == (1, 2, 0.75)
    assert info.grad_norm > 0


def test_sac_reports_its_entropy_and_temperature():
    spaces = rl.Box(0, 1, (1,)), rl.Box(-9, 9, (1,))
    actor = rl.GaussianActor(*spaces, hidden=(), std=0.01, key=KEY)
    agent = rl.SAC(actor, rl.CriticEnsemble(*spaces, hidden=(), key=KEY), temperature=0.3)
    step = window([1], obs=jnp.zeros(1), action=jnp.zeros(1), next_obs=jnp.zeros((1, 1)))
    _, info = eqx.filter_jit(agent.update_critics)(batch_of(*[step] * 300), key=KEY)
    assert info.entropy == pytest.approx(np.log(0.01 * np.sqrt(2 * np.pi * np.e)), abs=0.15)
    assert info.temperature == pytest.approx(0.3)


RISE = np.minimum(np.linspace(0, 200, 100), 100)
SETTLING_KL = np.r_[1e-2, [1e-9] * 99]  # The least that a policy can move, and yet have learned.


def history_of(returns, *, noise=0.0, seed=0, start=0, evaluation=None, **metrics):
    returns = np.asarray(returns, float)
    returns = returns + noise * np.random.default_rng(seed).normal(size=returns.shape)
    return rl.History(
        steps=np.broadcast_to(start + 1_000 * np.arange(1, 101), returns.shape),
        episode_return=returns,
        episodes=np.full(returns.shape, 5),
        diverged=np.zeros(returns.shape, bool),
        metrics={name: np.broadcast_to(x, returns.shape) for name, x in metrics.items()},
        evaluation=evaluation,
    )


@pytest.mark.parametrize(
    "history, phrase",
    [
        (history_of([-200] * 100), "never changes"),
        (history_of([20] * 100, noise=3), "not improving"),
        (history_of(np.r_[RISE[:70], [10] * 30], noise=3), "collapsed"),
        (history_of(RISE, q_value=9 * RISE, value_limit=100.0), "too large to be true"),
        (history_of(RISE, kl=0.7, clipped=0.6), "changes too much"),
        (history_of(RISE, grad_norm=np.geomspace(1, 1e9, 100)), "exploding"),
        (history_of(np.r_[0, [9] * 99], noise=1, kl=1e-9), "still the one that it began with"),
        (history_of(RISE, skipped=0.9), "not finite"),
        (history_of([20] * 100, noise=3, entropy=0.001), "stopped exploring"),
        (history_of([20] * 100, noise=3, explained_variance=-0.2), "do not predict"),
        (history_of([20] * 100, noise=3, grad_norm=0.0), "gradient is zero"),
        (history_of(RISE, noise=1, evaluation=np.r_[RISE[:60], [5] * 40]), "greedy policy"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_it_names_a_fault(history, phrase):
    assert phrase in rl.diagnose(history)


@pytest.mark.parametrize("units", [1, -1e-6, 1e6])
def test_it_says_nothing_of_noisy_progress_in_any_units(units):
    curves = [RISE, np.linspace(0, 100, 100), np.r_[0, [100] * 99], np.r_[[0] * 80, RISE[:60:3]]]
    offset = 0 if units > 0 else -300
    for seed, curve in enumerate(10 * curves):
        healthy = {"entropy": 0.001, "explained_variance": 0.0, "kl": SETTLING_KL}
        history = history_of(
            abs(units) * (curve + offset), noise=8 * abs(units), seed=seed, **healthy
        )
        assert rl.diagnose(history) == ""


def test_it_tells_a_quick_rise_from_noise_that_is_half_as_large():
    quick = np.r_[[0] * 6, [20] * 94]
    rising, flat = (history_of([curve] * 100, noise=10) for curve in (quick, [20] * 100))
    assert sum(bool(rl.diagnose(member_of(rising, i))) for i in range(100)) <= 5
    assert sum("not improving" in rl.diagnose(member_of(flat, i)) for i in range(100)) >= 95


def member_of(history, index):
    return from_columns({name: x[index] for name, x in columns_of(history).items()})


def test_a_later_call_may_begin_with_a_solved_task():
    assert rl.diagnose(history_of([500] * 100, start=50_000)) == ""
    assert rl.diagnose(history_of(np.r_[[500] * 90, [480] * 10], start=50_000)) == ""
    assert "collapsed" in rl.diagnose(history_of(np.r_[[500] * 80, [30] * 20], start=50_000))


def test_a_prize_that_is_always_won_and_ever_sooner_is_no_fault():
    lengths = np.linspace(300, 30, 100)
    assert rl.diagnose(dataclasses.replace(history_of([1] * 100), episode_length=lengths)) == ""
    assert rl.diagnose(dataclasses.replace(history_of([0] * 100), episode_length=lengths))


def test_it_names_the_members():
    text = rl.diagnose(history_of([RISE, [3] * 100, RISE, [4] * 100]))
    assert "2 of 4 members (1, 3). In member 1, it is 3 throughout" in text


def test_it_takes_a_history_alone(without_type_checks):
    with pytest.raises(TypeError, match="second result"):
        rl.diagnose((None, history_of(RISE)))


def test_runs_that_never_began_to_learn():
    assert "No update" in rl.diagnose(train(dqn_run(KEY, Count(7), warmup_steps=999), 80)[1])
    assert "No episode" in rl.diagnose(train(dqn_run(KEY, Count(7), warmup_steps=4), 20)[1])
    assert "diverged" in rl.diagnose(train_quietly(dqn_run(KEY, Count(7, reward=np.nan)), 80))
    assert "never changes" in rl.diagnose(train(dqn_run(KEY, Count(7, reward=0)), 800)[1])


def train_quietly(run, steps):
    with pytest.warns(RuntimeWarning, match="diverged"):
        return train(run, steps)[1]


def test_recorded_steps_have_no_episodes_to_miss():
    run = rl.presets.bc(Aim(), recorded(Aim()), hidden=(), batch_size=4, key=KEY)
    assert rl.diagnose(train(run, 20)[1]) == ""


@pytest.mark.slow
def test_ppo_at_a_rate_that_is_right_and_at_two_that_are_not():
    def make(key, rate):
        return rl.presets.ppo(
            Lock(), hidden=(8,), num_envs=8, horizon=8, learning_rate=rate, key=key
        )

    runs = eqx.filter_jit(eqx.filter_vmap(make))(keys(3), jnp.array([1e-9, 3e-3, 30]))
    history = train(runs, 12_800, records=40)[1]
    text = " ".join(rl.diagnose(history).split())
    assert "The return is not improving in 1 of 3 members (0)" in text
    assert "The policy hardly changes in 2 of 3 members (0, 2)" in text
    assert "The policy has stopped exploring in 1 of 3 members (2)" in text
    assert rl.diagnose(member_of(history, 1)) == ""


def test_a_named_evaluation_is_read_and_the_returns_of_self_play_are_not():
    falling, rising = np.r_[np.linspace(0, 1, 10), np.linspace(1, 0, 10)], np.linspace(0, 1, 20)
    history = rl.History(
        steps=np.arange(1, 21),
        episode_return=falling,
        episodes=np.full(20, 100),
        diverged=np.zeros(20, bool),
        metrics={},
    )
    assert "collapsed" in rl.diagnose(history)
    assert not rl.diagnose(
        dataclasses.replace(history, evaluation=rising, evaluation_info={"wins": rising})
    )
    offline = dataclasses.replace(
        history, episodes=np.zeros(20, int), evaluations={"test": falling}
    )
    assert "collapsed" in rl.diagnose(offline)


def test_with_one_gradient_step_in_an_update_only_the_entropy_shows_that_the_policy_moves():
    def diagnosis(entropy):
        history = rl.History(
            steps=np.arange(1, 21),
            episode_return=np.ones(20),
            episodes=np.full(20, 100),
            diverged=np.zeros(20, bool),
            metrics={"kl": np.zeros(20), "entropy": entropy},
        )
        return rl.diagnose(history)

    assert "hardly changes" in diagnosis(np.full(20, 0.69))
    assert "hardly changes" not in diagnosis(np.linspace(0.69, 0.4, 20))
