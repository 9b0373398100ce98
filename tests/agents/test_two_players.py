"""Games in turns: search, matches and self-play."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqx_rl as rl
from eqx_rl.training._scores import usual_scores

from ..helpers import KEY, Count, Duet, keys, train
from ..worlds import Nim, best_nim


@pytest.mark.parametrize("puct", [False, True])
def test_search_finds_the_moves_of_minimax_and_tries_no_illegal_one(puct):
    env = Nim()
    search = rl.TreeSearch(env.action_space, num_simulations=64, puct=puct, value_scale=1)

    @jax.vmap
    def solve(left):
        return search.optimize(env, left, env.observe(left), takes_turns=True, key=KEY)

    found = solve(jnp.array([1, 2, 4, 5, 3]))
    assert found.action[:4].tolist() == [0, 1, 0, 1]
    assert (
        (found.value[:4] > 0.3).all() and found.value[4] < -0.5 and (abs(found.value) < 1.001).all()
    )


@pytest.mark.parametrize(("rescale_values", "share"), [(True, 1.0), (False, 0.5)])
def test_only_rescaling_makes_a_tiny_difference_decide(rescale_values, share):
    def step(state, action, *, key):
        return state, rl.Step(0, 1e-4 * action, True, False)

    search = rl.TreeSearch(rl.Discrete(2), num_simulations=2, rescale_values=rescale_values)
    assert abs(search.optimize(step, 0, 0, key=KEY).policy[1] - share) < 0.01
    with pytest.raises(ValueError, match="PUCT always"):
        rl.TreeSearch(rl.Discrete(2), puct=True, rescale_values=False)


def take(n):
    return lambda obs, key: jnp.minimum(obs.obs, n) - 1


@pytest.mark.parametrize(
    ("stones", "opponent", "wins"),
    [(2, best_nim, [1, 0]), (7, best_nim, [1, 0]), (6, best_nim, [0, 1]), (6, take(1), [1, 1])],
)
def test_a_match_is_played_from_both_sides(stones, opponent, wins):
    result = rl.match(best_nim, opponent, Nim(stones), games=2, key=KEY)
    assert result.wins.tolist() == wins and (result.wins + result.losses == 1).all()
    assert result.score == np.mean(wins)


def test_both_sides_get_the_same_openings():
    result = rl.match(best_nim, best_nim, Nim(8), games=64, opening=1, key=KEY)
    assert 0.3 < result.wins[0] < 0.7 and result.wins[0] == result.losses[1]


def test_a_player_is_level_with_itself_even_if_an_opening_leaves_a_win_in_one():
    assert rl.match(best_nim, best_nim, Nim(6), games=64, opening=3, key=KEY).score == 0.5


class Paid(Nim):
    """Each move also earns the stones that were there."""

    def step(self, state, action, *, key):
        left, step = super().step(state, action, key=key)
        return left, dataclasses.replace(step, reward=1.0 * state)


def test_the_opponents_first_move_counts_and_its_answer_past_a_time_limit_does_not():
    env = rl.Against(rl.TimeLimit(Paid(9), 4), take(1), first=False)
    steps, _ = rl.rollout(take(1), env, steps=2, key=KEY)
    assert steps.reward.tolist() == [-9 + 8 - 7, 6] and steps.truncated.tolist() == [False, True]
    assert steps.next_obs.obs.tolist() == [6, 4]


@pytest.mark.slow
def test_a_search_plays_either_role_in_a_match():
    searcher = rl.SearchPolicy(rl.TreeSearch(rl.Discrete(2), num_simulations=32, value_scale=1))
    assert rl.match(searcher, best_nim, Nim(5), games=1, key=KEY).wins.tolist() == [1, 0]
    assert rl.match(best_nim, searcher, Nim(5), games=1, key=KEY).wins.tolist() == [1, 0]


class Fixed(rl.AbstractPolicy):
    most: jax.Array
    population_shape = property(lambda self: self.most.shape)

    def step(self, obs, memory, *, key, explore=True):
        return jnp.minimum(obs.obs, self.most.astype(int)) - 1, None, None


def test_populations_play_member_against_member_and_a_diverged_one_has_no_result():
    ours, theirs = Fixed(jnp.array([1.0, 2, jnp.nan])), Fixed(jnp.array([2.0, 2, 2]))
    wins = rl.match(ours, theirs, Nim(4), games=1, key=KEY).wins
    np.testing.assert_array_equal(wins, [[1, 0], [0, 1], [np.nan] * 2])
    assert np.isnan(rl.match(theirs, ours, Nim(4), games=1, key=KEY).score).tolist() == [0, 0, 1]


def test_random_tic_tac_toe_has_its_known_odds():
    game = rl.PgxEnv("tic_tac_toe")
    rl.check_env(rl.Against(game), steps=8)
    result = rl.match(rl.Against(game).opponent, None, game, games=4_000, key=KEY)
    found = np.stack([result.wins, result.draws, result.losses], 1)
    np.testing.assert_allclose(
        found, np.array([[737, 160, 363], [363, 160, 737]]) / 1260, atol=0.03
    )


@pytest.mark.parametrize("key", keys(4))
def test_pgx_shows_the_player_to_move_and_pays_the_one_who_moved(key):
    game, moves = rl.PgxEnv("tic_tac_toe"), [0, 3, 1, 4, 2]
    steps, _ = jax.jit(lambda: rl.rollout(rl.OpenLoop(moves), game, steps=5, key=key))()
    assert steps.reward.tolist() == [0, 0, 0, 0, 1] and steps.terminated[-1]
    own, others = (np.flatnonzero(steps.obs.obs[3, ..., i]).tolist() for i in range(2))
    assert (own, others) == ([3], [0, 1])


def test_returns_change_sign_at_each_move_and_stop_at_a_random_one():
    class Values(eqx.Module):
        values: jax.Array

        def __call__(self, obs):
            return jnp.zeros(2), self.values[obs]

    sizes = {"lambda_": 1.0, "num_epochs": 1, "num_minibatches": 1, "max_grad_norm": None}
    search, sgd = rl.TreeSearch(rl.Discrete(2)), optax.sgd
    agent = rl.AlphaZero(Values(jnp.zeros(6)), search, **sizes, optimizer=sgd, learning_rate=5)
    steps, _ = rl.rollout(take(1), Nim(5), steps=5, key=KEY)
    extras = {
        "policy": jnp.ones((5, 2)) / 2,
        "value": jnp.full(5, 0.25),
        "is_random": jnp.arange(5) == 1,
    }
    steps = jax.tree.map(lambda x: x[:, None], dataclasses.replace(steps, extras=extras))
    found = agent.update(steps, key=KEY)[0].network.values
    np.testing.assert_allclose(found, [0, 1, -1, 1, 0.25, -0.25], atol=1e-6)


@pytest.mark.slow
def test_self_play_solves_nim_and_a_match_serves_as_its_evaluation():
    env, sizes = Nim(10), {"hidden": (32,), "num_envs": 16, "num_simulations": 4}
    runs = eqx.filter_vmap(lambda key: rl.presets.alphazero(env, **sizes, key=key))(keys(3))
    runs, history = train(
        runs, 12_000, evaluate=lambda run, *_: rl.match(run.agent, best_nim, env, games=1, key=KEY)
    )
    assert (history.evaluation[:, -1] == 0.5).all()
    assert (history.evaluation_info["losses"][:, -1] == 0.5).all()
    left = jnp.array([1, 2, 4, 5, 7, 8, 10])
    for i in range(3):
        agent = rl.member(runs.agent, i)
        moves = [agent.act(env.observe(x), key=KEY, explore=False) for x in left]
        np.testing.assert_array_equal(moves, left % 3 - 1)


@pytest.mark.slow
def test_pbt_ranks_self_play_by_a_match():
    sizes = {"hidden": (), "num_envs": 8, "horizon": 1, "num_simulations": 2}
    runs = eqx.filter_vmap(lambda key: rl.presets.alphazero(Nim(), **sizes, key=key))(keys(2))

    def pbt(**score):
        return rl.PBT({"agent.learning_rate": (1e-4, 1e-2)}, every_steps=8, **score, key=KEY)

    with pytest.raises(ValueError, match=r"do not rank.*rl\.match"):
        train(runs, 16, pbt=pbt())
    players = Fixed(jnp.array([2.0, 1.0]))  # On 2 stones, only the first wins.
    by_match = pbt(score=lambda _, key: rl.match(players, best_nim, Nim(2), games=1, key=key))
    assert train(runs, 16, pbt=by_match, records=2)[1].parent[:, -1].tolist() == [0, 0]


def test_a_one_player_agent_can_train_against_an_opponent():
    run = rl.presets.pqn(rl.Against(Nim(), best_nim), hidden=(), num_envs=2, horizon=4, key=KEY)
    assert eqx.filter_eval_shape(run.step)[1].metrics


def game():
    return rl.PgxEnv("tic_tac_toe")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rl.presets.ppo(game(), key=KEY), r"PPO is for one player.*`rl\.Against"),
        (lambda: rl.presets.muzero(rl.TimeLimit(game(), 9), key=KEY), "MuZero is for one player"),
        (lambda: rl.model_score(game(), game().reset(key=KEY)[0]), "for one player"),
        (lambda: rl.ActionRepeat(game(), 2), "for one player"),
        (
            lambda: rl.evaluate(
                rl.presets.pqn(rl.Against(game()), key=KEY).agent, game(), episodes=1, key=KEY
            ),
            "PQN is for one player",
        ),
        (lambda: rl.presets.alphazero(rl.GymnaxEnv("CartPole-v1"), key=KEY), "take turns"),
        (lambda: rl.presets.alphazero(rl.PgxEnv("2048"), key=KEY), "take turns"),
        (lambda: rl.presets.alphazero(Duet(), key=KEY), "act at once"),
        (lambda: rl.match(best_nim, None, rl.Against(Nim()), games=1, key=KEY), "take turns"),
        (lambda: rl.match(best_nim, Fixed(jnp.ones(2)), Nim(), games=1, key=KEY), "one shape"),
        (
            lambda: rl.SearchPolicy(rl.TreeSearch(Count().action_space)).step(0, None, key=KEY),
            "rules",
        ),
    ],
)
def test_what_does_not_fit_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.slow
def test_the_usual_score_in_a_game_is_that_against_random_moves():
    game = rl.PgxEnv("tic_tac_toe")

    def leftmost(obs, key):
        return jnp.argmax(obs.legal)

    score = usual_scores(leftmost, game, episodes=8, key=KEY)
    assert score == rl.match(leftmost, None, game, games=8, key=KEY).score < 1
