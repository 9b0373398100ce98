"""Locking a folder against a second job.

It uses an operating-system file lock, which is released however the process dies.
"""

import contextlib
import errno
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_NAME = ".job"
_ALREADY_LOCKED = errno.EACCES, errno.EAGAIN, errno.EDEADLK
_OPEN_FILES: set[IO[str]] = set()

if sys.platform == "win32":
    import msvcrt

    def _lock(file: IO[str]) -> None:
        file.seek(2**20)  # Locked bytes cannot be read, so these are past the end.
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(file: IO[str]) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _close_inherited_files() -> None:
        """Otherwise a forked worker, as in a vector environment, keeps a killed job's lock."""
        while _OPEN_FILES:
            _OPEN_FILES.pop().close()

    os.register_at_fork(after_in_child=_close_inherited_files)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder / _NAME
    file = _acquire(path)
    _OPEN_FILES.add(file)
    try:
        yield
    finally:
        if file in _OPEN_FILES:
            _OPEN_FILES.remove(file)
            with contextlib.suppress(OSError):  # Windows cannot delete an open file.
                path.unlink()
            file.close()


def _acquire(path: Path) -> IO[str]:
    while True:
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(path.open("a+", errors="replace"))
            _lock_or_refuse(file, path.parent)
            # A job that ended just now has deleted the file that we locked.
            if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
                file.truncate(0)
                print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
                cleanup.pop_all()
                return file


def _lock_or_refuse(file: IO[str], folder: Path) -> None:
    try:
        _lock(file)
    except OSError as error:
        if error.errno in _ALREADY_LOCKED:
            file.seek(0)
            raise RuntimeError(
                f"{folder} is in use by another job ({file.readline().strip() or 'just started'}). "
                "Wait for that job or stop it, or give this one a folder of its own."
            ) from None
        warnings.warn(
            f"The file system of {folder} has no locks ({error.strerror}), so a second job there "
            "would not be noticed.",
            stacklevel=2,
        )
