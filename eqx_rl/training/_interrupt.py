"""Handling Ctrl-C and SIGTERM, so that training stops only where the run is in a valid state."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import final

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@final
class Interrupts:
    """Turns either signal into a `KeyboardInterrupt`, which a block of code can defer.

    Attributes:
        pending: Whether a signal has arrived and has not been acted on yet.
        received: The first signal that arrived, if any has.
    """

    def __init__(self):
        self.pending = False
        self.received: int | None = None
        self._depth = 0
        self._process = os.getpid()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Installs the signal handlers, except where the user has installed their own.

        After a SIGTERM, the `KeyboardInterrupt` leaves the block as a `SystemExit`, with the
        status that a shell gives a job that the signal has ended.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        ours = [x for x in _DEFAULTS if in_main_thread and signal.getsignal(x) == _DEFAULTS[x]]
        for number in ours:
            signal.signal(number, self._handle)
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if self.received != signal.SIGTERM:
                raise
            termination = SystemExit(128 + signal.SIGTERM)
            vars(termination).update(vars(interrupt))
            raise termination from None
        finally:
            for number in ours:
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, _DEFAULTS[number])

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._process:
            # A worker that was forked in training has inherited this handler. If it put off the
            # SIGTERM that Python sends it at exit, the program would never end.
            signal.signal(number, _DEFAULTS[signal.Signals(number)])
            signal.raise_signal(number)
            return
        if number == signal.SIGTERM and self.received is not None:
            return  # Schedulers repeat SIGTERM, which must not abort the last checkpoint.
        self.received = self.received or number
        is_second = self.pending
        # Python drops an exception that is raised inside a finaliser, so the signal stays pending.
        self.pending = not (is_second and self._depth)
        if is_second or not self._depth:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Raises the exception only once the block is done. A second Ctrl-C raises at once.

        During a compiled call, the old run has been donated and the new one has not been returned.
        """
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self.pending and not self._depth:
            self.pending = False
            raise KeyboardInterrupt
