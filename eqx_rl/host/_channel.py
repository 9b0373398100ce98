"""Calls from compiled code out to the host, which are answered on the thread that started it.

XLA runs a callback on any of its threads, and once on each device. But an OpenGL context or a
signal handler belongs to one thread, and a vector environment steps all members at once. So a
helper thread waits for the compiled call, the callbacks only post their arrays, and the caller's
own thread answers when every device has asked.
"""

import functools
import itertools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias, final

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Int32

from ..backend._kernels import on_cpu
from ..backend._layout import Layout
from ..support._tree import is_key
from ..support._types import Tree

Answer: TypeAlias = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""From all members' inputs, to their outputs. It may give only the first few of those."""

# A program is compiled once for many calls, so it finds its channel by a number among its inputs.
_OPEN: dict[int, "Channel"] = {}
_NUMBERS = itertools.count(1)


def call_host(address: Int32[Array, "2"], name: str, inputs: Tree, like: Tree) -> Tree:
    """Has the channel's answer of this `name` turn one member's `inputs` into arrays `like` these.

    After an error on the host, all of them are zeros.

    Args:
        address: The channel's `number`, and the member's index.
        name: Which answer to call.
        inputs: Arrays. No two calls may have the same, or XLA would make only one.
        like: `jax.ShapeDtypeStruct`s.
    """
    shapes, structure = jax.tree.flatten(like)
    arrays = [jr.key_data(x) if is_key(x) else x for x in jax.tree.leaves(inputs)]
    raw = [jax.eval_shape(jr.key_data, x) if is_key(x) else x for x in shapes]
    if on_cpu():  # It takes 3 µs, and the portable form over ten times as long.
        callback = functools.partial(_post_buffers, name)
        outputs = buffer_callback(callback, raw, vmap_method="broadcast_all")(address, *arrays)
    else:
        callback = functools.partial(_post_arrays, name, raw)
        outputs = jax.pure_callback(callback, raw, address, *arrays, vmap_method="broadcast_all")
    return structure.unflatten(
        jr.wrap_key_data(x, dtype=shape.dtype) if is_key(shape) else x
        for x, shape in zip(outputs, shapes)
    )


def _post_buffers(name: str, _: object, outputs: Sequence[Any], address: Any, *inputs: Any) -> None:
    _post(name, np.asarray(address), list(map(np.asarray, inputs)), list(map(np.asarray, outputs)))


def _post_arrays(name: str, like: Sequence[Any], address: Any, *inputs: Any) -> list[np.ndarray]:
    outputs = [np.zeros(address.shape[:-1] + x.shape, x.dtype) for x in like]
    _post(name, np.asarray(address), list(map(np.asarray, inputs)), outputs)
    return outputs


def _post(name: str, address: np.ndarray, inputs: list[Any], outputs: list[Any]) -> None:
    if address.ndim == 1:  # A lone run has no axis of members.
        address = address[None]
        inputs = [x[None] for x in inputs]
        outputs = [x[None] for x in outputs]
    channel = _OPEN.get(address[0, 0])
    request = _Request(name, address[:, 1], inputs, outputs, queue.SimpleQueue())
    if channel is None or not channel.ask(request):
        for output in outputs:
            output[...] = 0


class _Request(NamedTuple):
    """One device's call. Its arrays are `[members, ...]`, and last only until it is woken."""

    name: str
    members: np.ndarray
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    wake: queue.SimpleQueue


@final
class Channel:
    """Serves one call of a compiled function.

    Attributes:
        number: For the `address` of `call_host`.
    """

    def __init__(self, layout: Layout):
        self.number = next(_NUMBERS) % 2**31
        self._layout = layout
        # JAX makes a portable callback on only one device of a group.
        if on_cpu():
            self._callers = len(set(layout.devices) & set(jax.local_devices()))
        else:
            self._callers = layout.groups
        self._arrivals: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._waiting: list[_Request] = []
        self._answered = 0
        self._is_closed = False

    def addresses(self) -> np.ndarray:
        """Each member's, `[*members, 2]`."""
        members = np.arange(self._layout.members, dtype=np.int32).reshape(self._layout.shape)
        return np.stack([np.full_like(members, self.number), members], -1)

    def serve(
        self, compiled: Callable[..., Tree], args: tuple[Tree, ...], answers: Mapping[str, Answer]
    ) -> tuple[Tree, BaseException | None]:
        """The result of `compiled(*args)`, and the error that ended its answers, if any.

        Raised inside a callback, that would become an error of XLA's, and donated arrays be lost.

        JAX's settings belong to a thread, so `compiled` must have been compiled ahead of time.
        """
        # The helper would take NumPy's arrays in by its own setting of `jax_enable_x64`.
        args = tuple(jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in args)
        outcome: Future[Tree] = Future()

        def wait() -> None:
            try:
                outcome.set_result(jax.block_until_ready(compiled(*args)))
            except BaseException as error:
                outcome.set_exception(error)
            self._arrivals.put(None)

        failure = None
        _OPEN[self.number] = self
        try:
            threading.Thread(target=wait, daemon=True).start()
            while requests := self._next_requests():
                self._answer(requests, answers[requests[0].name])
        except BaseException as error:  # Ctrl-C, too.
            failure = error
        finally:
            self._close()
        return outcome.result(), failure

    def ask(self, request: _Request) -> bool:
        """On XLA's thread: waits for the answer to `request`, and says whether there was one."""
        answered = self._answered
        self._waiting.append(request)
        if self._is_closed:
            return False
        self._arrivals.put(request)
        request.wake.get()
        return self._answered > answered

    def _next_requests(self) -> list[_Request]:
        """One from each device, or none if the compiled call is over."""
        requests = []
        while len(requests) < self._callers:
            request = self._arrivals.get()
            if request is None:
                return []
            requests.append(request)
        return requests

    def _answer(self, requests: list[_Request], answer: Answer) -> None:
        members = self._layout.members
        if len(requests) == 1 and len(requests[0].members) == members:
            (request,) = requests
            results = answer([x.copy() for x in request.inputs])
            for output, result in zip(request.outputs, results):
                output[...] = result.reshape(output.shape)
        else:
            results = answer(_joined(requests, members))
            for request in requests:
                for output, result in zip(request.outputs, results):
                    output[...] = result.reshape(members, *output.shape[1:])[request.members]
        # One count decides for all devices, so that Ctrl-C cannot leave some of them a step ahead.
        self._answered += 1
        for request in requests:
            request.wake.put(None)
        del self._waiting[: len(requests)]

    def _close(self) -> None:
        self._is_closed = True
        del _OPEN[self.number]
        for request in self._waiting:
            request.wake.put(None)


def _joined(requests: list[_Request], members: int) -> list[np.ndarray]:
    """The inputs of all members, without those that fill a device up or that a group repeats."""
    by_first_member = {int(request.members[0]): request.inputs for request in requests}
    in_order = [by_first_member[first] for first in sorted(by_first_member)]
    return [np.concatenate(parts)[:members] for parts in zip(*in_order)]
