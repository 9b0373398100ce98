"""Calls from compiled code out to the host.

XLA runs a callback on any of its threads, and once on each device. But an OpenGL context or a
signal handler belongs to one thread, and a vector environment steps all members at once. So a
helper thread waits for the compiled call, the callbacks only post their arrays, and the caller's
own thread answers when every device has asked. The change of threads takes longer than a small
environment's step, so answers that can be given on any thread do without it.
"""

import ctypes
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
from ..support._tree import default_float, is_key
from ..support._types import Tree

Answer: TypeAlias = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""From all members' inputs, to their outputs. It may give only the first few of those."""

# A program is compiled once for many calls, so it finds its channel by a number among its inputs.
_OPEN: dict[int, "Channel"] = {}
_NUMBERS = itertools.count(1)
_THREAD = threading.local()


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
    _keep_thread_state()
    _post(name, np.asarray(address), list(map(np.asarray, inputs)), list(map(np.asarray, outputs)))


def _keep_thread_state() -> None:
    """Python makes and frees a state, with a mapped stack, for each call from a foreign thread.

    That is an eighth of a small DQN's step. One further hold on the state keeps it for good.
    """
    if not hasattr(_THREAD, "is_held"):
        _THREAD.is_held = True
        ctypes.pythonapi.PyGILState_Ensure()


def _post_arrays(name: str, like: Sequence[Any], address: Any, *inputs: Any) -> list[np.ndarray]:
    outputs = [np.zeros(address.shape[:-1] + x.shape, x.dtype) for x in like]
    _post(name, np.asarray(address), list(map(np.asarray, inputs)), outputs)
    return outputs


def _post(name: str, address: np.ndarray, inputs: list[Any], outputs: list[Any]) -> None:
    if address.ndim == 1:  # A lone run has no axis of members.
        address = address[None]
        inputs = [x[None] for x in inputs]
    channel = _OPEN.get(address.item(0))
    request = _Request(name, address[:, 1], inputs, outputs)
    if channel is None or not channel.ask(request):
        for output in outputs:
            output[...] = 0


class _Request(NamedTuple):
    """One device's call. Its inputs are `[members, ...]`. The arrays last until it is woken."""

    name: str
    members: np.ndarray
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


@final
class Channel:
    """Serves one call of a compiled function.

    Args:
        layout: That of the function's members.
        on_any_thread: Whether the answers may be given on XLA's threads.

    Attributes:
        number: For the `address` of `call_host`.
    """

    def __init__(self, layout: Layout, *, on_any_thread: bool = False):
        self.number = next(_NUMBERS) % 2**31
        self._layout = layout
        # JAX makes a portable callback on only one device of a group.
        if on_cpu():
            self._callers = len(set(layout.devices) & set(jax.local_devices()))
        else:
            self._callers = layout.groups
        # JAX's precision is a setting of each thread, and XLA's have the usual one.
        self._answers_in_place = on_any_thread and default_float() == np.float32
        self._answers: Mapping[str, Answer] = {}
        self._failure: BaseException | None = None
        self._arrivals: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._waiting: list[queue.SimpleQueue[None]] = []
        self._gathered: list[_Request] = []
        self._lock = threading.Lock()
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

        self._answers = answers
        _OPEN[self.number] = self
        try:
            threading.Thread(target=wait, daemon=True).start()
            while requests := self._next_requests():
                self._answer(requests)
        except BaseException as error:  # Ctrl-C, too.
            self._failure = error
        finally:
            del _OPEN[self.number]
            self._close()
        return outcome.result(), self._failure

    def ask(self, request: _Request) -> bool:
        """On XLA's thread: waits for the answer to `request`, and says whether there was one."""
        answered = self._answered
        if self._answers_in_place and self._callers == 1:
            self._answer_in_place([request])
            return self._answered > answered
        wake = queue.SimpleQueue()
        self._waiting.append(wake)
        if self._is_closed:
            return False
        if not self._answers_in_place:
            self._arrivals.put(request)
        elif requests := self._gathered_with(request):
            # The last device to ask answers for all. A third thread would have to share a core.
            self._answer_in_place(requests)
        wake.get()
        return self._answered > answered

    def _gathered_with(self, request: _Request) -> list[_Request]:
        """All devices' requests if this is the last of them, and otherwise none."""
        with self._lock:
            self._gathered.append(request)
            if len(self._gathered) < self._callers:
                return []
            requests = self._gathered
            self._gathered = []
            return requests

    def _answer_in_place(self, requests: list[_Request]) -> None:
        # `_close` waits for the lock, so that it wakes no device whose answer is being written.
        with self._lock:
            try:
                if not self._is_closed:
                    self._answer(requests)
                    return
            except BaseException as error:
                self._failure = error
        self._close()

    def _next_requests(self) -> list[_Request]:
        """One from each device, or none if the compiled call is over."""
        requests = []
        while len(requests) < self._callers:
            request = self._arrivals.get()
            if request is None:
                return []
            requests.append(request)
        return requests

    def _answer(self, requests: list[_Request]) -> None:
        members = self._layout.members
        first = requests[0]
        answer = self._answers[first.name]
        if len(requests) == 1 and len(first.members) == members:
            results = answer([x.copy() for x in first.inputs])
            for output, result in zip(first.outputs, results):
                output[...] = result.reshape(output.shape)
        else:
            results = answer(_joined(requests, members))
            for request in requests:
                for output, result in zip(request.outputs, results):
                    rows = result.reshape(members, result.size // members)[request.members]
                    output[...] = rows.reshape(output.shape)
        # One count decides for all devices, so that Ctrl-C cannot leave some of them a step ahead.
        self._answered += 1
        waiting = self._waiting[: len(requests)]
        for wake in waiting:
            wake.put(None)
        del self._waiting[: len(waiting)]

    def _close(self) -> None:
        """Ends the answers, and lets the devices that wait for one go on without."""
        with self._lock:
            self._is_closed = True
        for wake in self._waiting:
            wake.put(None)


def _joined(requests: list[_Request], members: int) -> list[np.ndarray]:
    """The inputs of all members, without those that fill a device up or that a group repeats."""
    by_first_member = {int(request.members[0]): request.inputs for request in requests}
    in_order = [by_first_member[first] for first in sorted(by_first_member)]
    return [np.concatenate(parts)[:members] for parts in zip(*in_order)]
