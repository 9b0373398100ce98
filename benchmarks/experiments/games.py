"""The protocols of self-play."""

import time

import jax.random as jr

import eqx_rl as rl

from .protocols import TEST_SEED, population, row, train
from .tic_tac_toe import losing_games, perfect_player


def self_play(env, steps, **settings):
    """The agents of four seeds, and a note on how long they took."""
    began = time.perf_counter()
    runs = population(lambda key: rl.presets.alphazero(env, **settings, key=key), 4, shift=1)
    runs, _ = train(runs, steps)
    return runs.agent, f"all seeds train in {time.perf_counter() - began:.0f} s"


def tic_tac_toe(task, steps, games=1_000):
    env, key = rl.PgxEnv(task), jr.key(TEST_SEED)
    (agents, timing), rows = self_play(env, steps), []
    for name, opponent in {"minimax": perfect_player(), "random play": None}.items():
        lost = rl.match(agents, opponent, env, games=games, key=key).losses.sum(1) * games
        rows.append(row(steps, lost, f"games lost to {name}, of {games:,} from each side"))
    lost = [losing_games(rl.member(agents, i)) for i in range(4)]
    return [*rows, row(steps, lost, f"games lost without search, of all possible ones; {timing}")]


def connect_four(task, steps, games=200):
    env, key = rl.PgxEnv(task), jr.key(TEST_SEED)
    (agents, timing), each = self_play(env, steps), f"of {games} games from each side"
    search = rl.SearchPolicy(rl.member(agents, 0).search)
    against_random = rl.match(agents, None, env, games=games, key=key)
    against_search = rl.match(agents, search, env, games=games, opening=4, key=key)
    note = f"% won against its search with no network, after 4 random moves, {each}; {timing}"
    return [
        row(steps, 100 * against_random.wins.mean(1), f"% won against random play, {each}"),
        row(steps, 100 * against_search.wins.mean(1), note),
    ]
