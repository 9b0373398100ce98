"""Faults of a run's buffer that show only once it holds steps."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..backend._processes import to_host
from ..backend._shared import unshared
from ..buffers._base import AbstractBuffer
from ..buffers._hindsight import HindsightBuffer
from ..core._population import member
from ..runs._engine import Engine
from ..runs._off_policy import OffPolicyRun
from ..runs._offline import OfflineRun
from ..runs._run import AbstractRun
from ..support._types import Flag, Tree

_TOLERATED_SHARE = 0.02  # Rounding may move a step to the other side of a goal's threshold.


def check_collected(engine: Engine) -> None:
    """Called after each chunk. It reads a few items, whatever the capacity."""
    engine.inspect(_check_buffers)


def _check_buffers(run: AbstractRun) -> None:
    if not isinstance(run, OffPolicyRun):
        return
    for buffer in run._buffers:
        if buffer._has_frames and to_host(_each_member(_has_lost_frames, buffer)).any():
            raise ValueError(
                "The buffer's oldest items have lost their frames, and cannot be drawn. Check that "
                "`frame_axis` is that of a stack of frames, oldest first. If it is, the episodes "
                "are too short for `spare_frames`: raise that, or leave `frame_axis` out."
            )
        _check_goals(buffer)


def check_recorded_goals(run: AbstractRun) -> None:
    if isinstance(run, OfflineRun) and isinstance(run.buffer, HindsightBuffer):
        data = run._buffer
    elif isinstance(run, OffPolicyRun) and isinstance(run.data, HindsightBuffer):
        data = run._data
    else:
        return
    if run.population_shape:
        data = member(data, (0,) * len(run.population_shape))
    _check_goals(unshared(data))


def _check_goals(buffer: AbstractBuffer) -> None:
    if not isinstance(buffer, HindsightBuffer):
        return
    share, given, stored = map(to_host, _each_member(HindsightBuffer._disagreement, buffer))
    if share.max() > _TOLERATED_SHARE:
        worst = share.argmax()
        raise ValueError(
            f"For the goal that was pursued, `reward_of` disagrees with {share.max():.0%} of the "
            f"newest steps: it gives (reward, terminated) = {_outcome(given, worst)} where the "
            f"environment gave {_outcome(stored, worst)}. Relabelled steps would teach another "
            "task. Make the two equal: put what any other term depends on, such as the cost of the "
            "action, into `achieved_goal`, or take that term out of the environment's reward."
        )


def _outcome(outcomes: np.ndarray, member: np.integer) -> str:
    reward, terminated = outcomes.reshape(-1, 2)[member]
    return f"({reward:.4g}, {bool(terminated)})"


def _has_lost_frames(buffer: AbstractBuffer) -> Flag:
    ring = buffer._ring
    oldest = (ring.cursor - ring.size + jnp.arange(ring.width, dtype=jnp.int32)) % ring.capacity
    return (ring.size > 0) & ~ring.is_whole(oldest).all()


@eqx.filter_jit
def _each_member(f: Callable[[Tree], Tree], buffer: AbstractBuffer) -> Tree:
    for _ in buffer.size.shape:
        f = eqx.filter_vmap(f)
    return f(buffer)
