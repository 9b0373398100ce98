import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.planners._icem import colour

from ..helpers import KEY, Count, assert_same, differ, keys

BOX, UNIT = rl.Box([0, -1], [10, 3]), rl.Box(-1, 1, (1,))
GOAL = np.array([[2, 0], [7, 2.5], [12, -4]], np.float32)  # The last step is out of bounds.
PLANNERS = {
    "CEM": lambda space, **kw: rl.CEM(space, num_samples=128, num_elites=16, **kw),
    "iCEM": lambda space, **kw: rl.iCEM(space, num_samples=128, noise_exponent=0.5, **kw),
    "MPPI": lambda space, **kw: rl.MPPI(
        space, num_samples=2048, spread=0.15, temperature=0.1, **kw
    ),
}


@pytest.fixture(params=PLANNERS)
def make(request):
    return PLANNERS[request.param]


def closeness(actions, key):
    return -jnp.sum((actions - GOAL) ** 2)


@eqx.filter_jit
def optimize(planner, score, key=KEY):
    return planner.optimize(score, planner.init(), key=key)


def test_a_planner_finds_the_bounded_optimum_and_shifts_it(make):
    planner = make(BOX, horizon=3, num_iterations=20)
    plan, info = optimize(planner, closeness)
    np.testing.assert_allclose(plan.mean, [[2, 0], [7, 2.5], [10, -1]], atol=0.3)
    np.testing.assert_allclose(plan.action, [2, 0], atol=0.3)
    assert info.best_scores.shape == (20,) and info.best_scores[-1] > info.best_scores[0]
    assert_same(plan.shift().mean, plan.mean[jnp.array([1, 2, 2])])
    assert_same(plan.shift().std, planner.init().std)


def test_the_key_decides_the_plan_and_candidates_share_theirs(make):
    planner = make(BOX, horizon=3, num_iterations=2)
    assert_same(optimize(planner, closeness, jr.PRNGKey(0)), optimize(planner, closeness))
    assert differ(optimize(planner, closeness, jr.key(1)), optimize(planner, closeness))

    def lucky(actions, key):
        return closeness(actions, key) + 100 * jr.uniform(key)

    np.testing.assert_allclose(
        optimize(planner, lucky)[0].mean, optimize(planner, closeness)[0].mean, atol=0.01
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_scores_rank_last_and_are_counted(make, bad):
    planner = make(UNIT, horizon=1, num_iterations=1)
    plan, info = optimize(planner, lambda actions, key: jnp.where(actions[0, 0] > 0, bad, 0))
    assert plan.mean[0, 0] < 0 and 0.25 < info.num_nonfinite / planner.num_samples < 0.75
    plan, info = optimize(planner, lambda actions, key: bad)
    assert_same(plan, planner.init())
    assert info.num_nonfinite == planner.num_samples


def test_tied_scores_give_a_finite_plan_in_bounds(make):
    plan, _ = optimize(make(BOX, horizon=3), lambda actions, key: 1.0)
    assert jax.vmap(BOX.contains)(plan.mean).all() and np.isfinite(plan.std).all()


def test_bad_scores_plans_and_spaces_are_named(make):
    planner = make(BOX, horizon=3)
    with pytest.raises(ValueError, match=r"one scalar for one sequence, got float32\[3\]"):
        optimize(planner, lambda actions, key: actions[:, 0])
    with pytest.raises(ValueError, match=r"init\(\)"):
        planner.optimize(closeness, make(BOX, horizon=4).init(), key=KEY)
    with pytest.raises(ValueError, match="unbounded"):
        make(rl.Box(0, np.inf, (1,)), horizon=3)


@pytest.mark.parametrize("kind", [rl.CEM, rl.iCEM])
def test_more_elites_than_samples_are_refused(kind):
    with pytest.raises(ValueError, match="Cannot keep 9 elites of 8 samples"):
        kind(UNIT, horizon=1, num_samples=8, num_elites=9)


@pytest.mark.parametrize(
    ("raw", "scores", "settings", "mean", "std"),
    [
        ([1.5, 3, -1], [1, 1, 0], {}, 1, 0.01),
        ([0.5, 0, -1], [1, 0, 0], {"num_elites": 1}, 0.5, 0.01),
        ([0.5, -1, -0.1], [2, 0, 1], {}, 0.2, 0.3),
        ([0.5, -1, -0.1], [2, 0, 1], {"smoothing": 0.25}, 0.15, 0.475),
        ([0.5, -1, -0.1], [-np.inf, -np.inf, 1], {}, -0.1, 0.01),
    ],
)
def test_cem_refits_as_worked_by_hand(raw, scores, settings, mean, std):
    cem = rl.CEM(UNIT, horizon=1, num_samples=3, **{"num_elites": 2} | settings)
    candidates = cem.init()._perturb(jnp.array([[raw]], float))
    plan = cem._refit(cem.init(), candidates, jnp.array(scores, float))
    assert (plan.mean[0, 0], plan.std[0, 0]) == pytest.approx((mean, std), abs=1e-6)


def test_mppi_weights_as_worked_by_hand(monkeypatch):
    monkeypatch.setattr(rl.MPPI, "_propose", lambda *_: jnp.eye(4)[None])
    mppi = rl.MPPI(rl.Box(0, 1, (4,)), horizon=1, num_samples=4, num_iterations=1)
    costs = jnp.array([1000, 1001, jnp.nan, -jnp.inf])
    plan, _ = mppi.optimize(lambda actions, key: -costs[actions.argmax()], mppi.init(), key=KEY)
    np.testing.assert_allclose(plan.mean[0], [0.7311, 0.2689, 0, 0], atol=1e-4)


@pytest.mark.parametrize("exponent", [0.0, 2.0])
def test_coloured_noise_has_its_spectrum_and_unit_variance(exponent):
    noise = np.asarray(colour(jr.normal(KEY, (16, 20_000)), jnp.array(exponent)))
    np.testing.assert_allclose(noise.var(1), 1, atol=0.05)
    power = (np.abs(np.fft.rfft(noise, axis=0)) ** 2).mean(1)[1:]
    np.testing.assert_allclose(power / power[0], np.arange(1, 9) ** -exponent, rtol=0.05)


def test_icem_never_loses_its_best_sample_and_acts_on_it():
    def bumpy(actions, key):
        return jnp.cos(30 * actions[0, 0]) - jnp.abs(actions[0, 0] - 0.4)

    plan, info = optimize(rl.iCEM(UNIT, horizon=1, num_samples=16, num_iterations=8), bumpy)
    assert (np.diff(info.best_scores) >= -1e-6).all()
    assert bumpy(plan.action[None], KEY) == pytest.approx(float(info.best_scores[-1]), abs=1e-5)


def test_categorical_cem_finds_a_code_among_a_million():
    code = jnp.array([3, 0, 2, 2, 1, 0, 3, 1, 1, 2])
    cem = rl.CEM(rl.Discrete(4), horizon=10, num_samples=128, num_elites=16, num_iterations=8)
    plan, _ = optimize(cem, lambda actions, key: jnp.sum(actions == code))
    assert_same(plan.probs.argmax(1), code)
    assert (plan.action, plan.shift().action) == (3, 0) and plan.shift().probs.min() > 0.125
    np.testing.assert_allclose(plan.probs.sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("env", "expected"),
    [(Count(9), 1.875 + 4 / 16), (Count(2, truncates=True), 1.875 + 4 / 16), (Count(2), 1.5)],
)
def test_model_score_discounts_stops_at_a_termination_and_ignores_time_limits(env, expected):
    score = rl.model_score(env, np.zeros(1), gamma=0.5, terminal_value=lambda obs: obs[0])
    assert score(np.zeros(4, np.int32), KEY) == expected


def test_particles_average_the_luck_and_nothing_counts_after_a_termination():
    class Lottery(Count):
        def step(self, state, action, *, key):
            reward = jnp.where(state[0] < 2, jr.normal(key), jnp.nan)
            return state + 1, rl.Step(state + 1, reward, state[0] == 1, False)

    for particles in (1, 16):
        score = rl.model_score(Lottery(), jnp.zeros(1), num_particles=particles)
        scores = jax.vmap(score, (None, 0))(jnp.zeros(5, int), keys(2000))
        assert scores.var() == pytest.approx(2 / particles, rel=0.1)


def test_a_proposal_wins_where_no_sample_would_score():
    needle = jnp.array([[2, 0], [7, 2.5]])

    def score(actions, key):
        return 1.0 * jnp.all(actions == needle)

    planner = rl.iCEM(BOX, horizon=2, num_iterations=1)
    proposals = jnp.stack([0 * needle, needle])
    plan, _ = eqx.filter_jit(planner.optimize)(score, planner.init(), proposals=proposals, key=KEY)
    assert plan.action.tolist() == [2, 0]
    with pytest.raises(ValueError, match=r"`proposals` has shape \(2, 2\)"):
        planner.optimize(score, planner.init(), proposals=needle, key=KEY)


def test_a_plan_can_begin_at_a_sequence():
    plan = rl.iCEM(BOX, horizon=3).init(GOAL)
    assert plan.mean.tolist() == [[2, 0], [7, 2.5], [10, -1]] and plan.action.tolist() == [2, 0]
    plan = rl.CEM(rl.Discrete(2), horizon=2).init(np.array([1, 0]))
    assert plan.probs.tolist() == [[0.25, 0.75], [0.75, 0.25]]


def test_a_proposal_beyond_the_bounds_is_clipped_and_a_search_checks_its_bounds():
    planner = rl.iCEM(rl.Box(-1, 1, (1,)), horizon=2)
    proposals = jnp.full((1, 2, 1), 9.0)
    plan, _ = planner.optimize(lambda x, key: x.sum(), planner.init(), proposals=proposals, key=KEY)
    assert plan.action == 1
    search = rl.TreeSearch(rl.Box(-1, 1, (1,)))
    search.check_actions(rl.Box(-1, 1, (1,)))
    with pytest.raises(ValueError, match="build it from"):
        search.check_actions(rl.Box(-2, 2, (1,)))
