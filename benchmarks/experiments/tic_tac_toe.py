"""Perfect tic-tac-toe, and the worst that can happen to a policy.

A board is a tuple of nine cells: 1 for the player to move, 2 for the other, and 0 if it is empty.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl

BOARDS = list(itertools.product(range(3), repeat=9))
PLACES = 3 ** np.arange(9)[::-1]  # A board's index is its number in base 3.
GRID = np.arange(9).reshape(3, 3)
LINES = [*GRID, *GRID.T, GRID.diagonal(), GRID[::-1].diagonal()]


def after(board, move):
    return tuple(2 if i == move else -cell % 3 for i, cell in enumerate(board))


def moves(board):
    return [i for i, cell in enumerate(board) if not cell]


def is_lost(board):
    return any(all(board[i] == 2 for i in line) for line in LINES)


@functools.cache
def minimax(board):
    return (
        -1 if is_lost(board) else max((-minimax(after(board, i)) for i in moves(board)), default=0)
    )


def perfect_player():
    """A policy that draws one of the best moves at random."""
    values = np.full((len(BOARDS), 9), -2)
    for own, board in zip(values, BOARDS):
        own[moves(board)] = [-minimax(after(board, i)) for i in moves(board)]
    logits = jnp.where(values == values.max(1, keepdims=True), 0, -jnp.inf)

    def play(obs, key):
        cells = obs.obs[..., 0] + 2 * obs.obs[..., 1]
        return jr.categorical(key, logits[cells.ravel().astype(int) @ PLACES])

    return play


def losing_games(agent):
    """How many of all the possible games from both sides the agent loses, with `act` alone."""
    cells = np.array(BOARDS)
    seen = np.stack([cells == 1, cells == 2], -1).reshape(-1, 3, 3, 2)
    act = jax.vmap(lambda obs: agent.act(obs, key=jr.key(0), explore=False))
    chosen = np.asarray(act(rl.Masked(seen, cells == 0)))

    def count(board, is_ours):
        if is_lost(board) or not moves(board):
            return int(is_ours and is_lost(board))
        options = [chosen[board @ PLACES]] if is_ours else moves(board)
        return sum(count(after(board, i), not is_ours) for i in options)

    return count(BOARDS[0], True) + count(BOARDS[0], False)
