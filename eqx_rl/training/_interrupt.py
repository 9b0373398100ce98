"""Putting Ctrl-C off until a run is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[bool]]:
    """Raises the `KeyboardInterrupt` of a Ctrl-C only once the block is done.

    In mid-chunk the old run has been donated and the new one is not yet in hand. A second Ctrl-C
    raises at once, and a handler that the user installed is left alone. The list that it
    gives is empty until a Ctrl-C.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield []
        return
    pressed = []

    def note(*_: object) -> None:
        if pressed:
            raise KeyboardInterrupt
        pressed.append(True)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt
