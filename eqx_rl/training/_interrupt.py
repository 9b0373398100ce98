"""Stopping at a Ctrl-C or a SIGTERM, but only where the run is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import final

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@final
class Interrupts:
    """Turns either signal into a `KeyboardInterrupt`, which a block of code can put off.

    Attributes:
        pending: Whether a signal has come, that has not yet stopped anything.
    """

    def __init__(self):
        self.pending = self._signalled = False
        self._depth = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """A handler that the user installed is left alone."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        ours = [x for x in _DEFAULTS if in_main_thread and signal.getsignal(x) == _DEFAULTS[x]]
        for number in ours:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number in ours:
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, _DEFAULTS[number])

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGTERM and self._signalled:
            return  # Schedulers repeat it, which must not cut the last checkpoint short.
        self._signalled = True
        is_second = self.pending
        # Python drops an exception that is raised inside a finaliser, so the signal stays pending.
        self.pending = not (is_second and self._depth)
        if is_second or not self._depth:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Raises the exception only once the block is done. A second Ctrl-C raises at once.

        In mid-chunk the old run has been donated, and the new one is not yet in hand.
        """
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        if self.pending and not self._depth:
            self.pending = False
            raise KeyboardInterrupt
