"""Finding where recorded steps do not follow on from one another."""

import functools
import math
import operator
from collections.abc import Callable
from types import ModuleType

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ..backend._processes import to_host
from ..core._data import Transition
from ..support._tracing import is_traced
from ..support._tree import replace
from ..support._types import Obs, Tree
from ._frames import Frames, map_images
from ._ring import Ring

_BLOCK = 4_096  # Steps that are compared at once, so that images need little memory beside them.
_MOST_FEATURES = 512
_UNLIKE_A_STEP = 1.5  # Times the largest move of any step within an episode.


def same_rows(first: Obs, second: Obs) -> Tree:
    """For each row, whether two observations are equal in all their parts."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second))
    equal = [(a == b).all(tuple(range(1, a.ndim))) for a, b in pairs]
    return functools.reduce(operator.and_, equal)


def _moves(xp: ModuleType, obs: Obs, next_obs: Obs) -> Tree:
    """For each row, how far each feature has moved. An image's pixels count together."""
    moves = []
    for before, after in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs)):
        rows = len(before), math.prod(before.shape[1:])
        if rows[1] <= _MOST_FEATURES:
            moves.append(abs(after.astype(np.float32) - before.astype(np.float32)).reshape(rows))
        else:
            moves.append((after != before).reshape(rows).sum(1, np.float32)[:, None])
    return xp.concatenate(moves, 1)


def with_breaks(steps: Transition) -> tuple[Transition, Tree]:
    """A sequence in which no return runs across episodes, and how many steps that has changed."""
    xp = jnp if is_traced(steps) else np
    following = jax.tree.map(lambda x: xp.roll(x, -1, 0), steps.obs)
    joins = same_rows(steps.next_obs, following)
    moves = functools.partial(_moves, xp, steps.obs, steps.next_obs)
    truncated, rows = _mend(xp, joins, moves, steps.terminated, steps.truncated)
    moved = rows != xp.arange(len(rows))
    changed = (moved | (truncated != steps.truncated)).sum(dtype=np.int32)
    if is_traced(moved) or moved.any():
        steps = jax.tree.map(lambda x: x[rows], steps)
    return replace(steps, truncated=truncated), changed


def ring_with_breaks(ring: Ring) -> Ring:
    """`with_breaks` for each environment's stored steps. It copies only the arrays that change."""
    size = int(to_host(ring.size))
    width = ring.width
    slots = (int(to_host(ring.cursor)) - size + np.arange(size)) % ring.capacity
    held = ring.items_on_host()
    obs, next_obs, terminated, given = held.obs, held.next_obs, held.terminated, held.truncated
    joins = np.ones(ring.capacity, bool)
    for block in _blocks(slots):
        joins[block] = same_rows(
            _rows(next_obs, block), _rows(obs, (block + width) % ring.capacity)
        )

    def moves_in(block: np.ndarray) -> np.ndarray:
        steps = _rows(replace(held, extras=None), block)
        with jax.core.eval_context():  # `held` has the numbers of any frames, not their pixels.
            steps = jax.device_get(map_images(_pixels, ring.frames, steps))
        return _moves(np, steps.obs, steps.next_obs)

    def moves(own: np.ndarray) -> np.ndarray:
        return np.concatenate([moves_in(block) for block in _blocks(own)])

    truncated = given.copy()
    sources = np.arange(ring.capacity)
    for first in range(min(width, size)):
        own = slots[first::width]
        own_moves = functools.partial(moves, own)
        truncated[own], rows = _mend(np, joins[own], own_moves, terminated[own], given[own])
        sources[own] = own[rows]
    moved = sources != np.arange(ring.capacity)
    if not (changed := int((moved | (truncated != given)).sum())):
        return ring
    with jax.core.eval_context():  # Under a constructor's `jit`, the data must stay untraced.
        items = ring.items
        if moved.any():
            kept = {"extras": items.extras} if ring.stride > 1 else {}  # Those have fewer rows.
            items = replace(_rows(replace(items, **dict.fromkeys(kept)), sources), **kept)
        items = replace(items, truncated=jnp.asarray(truncated))
        return replace(ring.with_items(items), num_mended=ring.num_mended + changed)


def _pixels(frames: Frames, numbers: np.ndarray) -> Tree:
    return frames.read(jnp.asarray(numbers))


def _blocks(slots: np.ndarray) -> list[np.ndarray]:
    return np.array_split(slots, len(slots) // _BLOCK + 1)


def _rows(tree: Tree, rows: Tree) -> Tree:
    return jax.tree.map(lambda x: x[rows], tree)


def _mend(
    xp: ModuleType, joins: Tree, moves: Callable[[], Tree], terminated: Tree, truncated: Tree
) -> Tree:
    """For a sequence: the flags `truncated`, and the row that each step is to be taken from.

    Args:
        xp: NumPy, or `jax.numpy` for traced steps.
        joins: Whether a step's `next_obs` is the next step's `obs`. A jump is a break.
        moves: Computes `_moves`, which most data never needs.
        terminated: As given.
        truncated: Likewise.
    """
    rows = xp.arange(len(joins))
    has_next = rows < len(joins) - 1
    times_out = truncated & ~terminated & has_next
    # If every time-out leads into the next episode, and by a move that no step makes, `next_obs`
    # was made by shifting `obs`. The true successors are lost, so the step before stands in.
    is_false = times_out & (joins | ~times_out).all()
    if xp is jnp or is_false.any():
        distances = moves()
        is_within = ~(terminated | truncated)
        largest = xp.where(is_within[:, None], distances, 0).max(0, keepdims=True)
        is_reset = (distances > _UNLIKE_A_STEP * largest).any(1) & times_out
        is_false &= distances.any(1) & is_reset.any() & xp.any(is_within)
    maximum = np.maximum.accumulate if xp is np else jax.lax.cummax
    sources = maximum(xp.where(is_false, -1, rows))
    sources = xp.where(sources < 0, xp.argmin(is_false), sources)
    is_break = (has_next & ~joins) | is_false | xp.roll(is_false, -1)
    return truncated | (is_break & ~terminated[sources]), sources
