"""The folder from which `train` resumes."""

import contextlib
import copy
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, final

import numpy as np

from ..backend._processes import all_gather, is_main_process, raise_in_all
from ..runs._run import AbstractRun
from ..support._arguments import as_count, as_optional_count
from ..support._types import Count
from ._lock import locked
from ._metadata import as_json
from ._save import PathLike, as_path, save_with_notes
from ._tensors import UNFINISHED, Json

Notes: TypeAlias = dict[str, np.ndarray]
_NAME = re.compile(r"step-(\d+)\.safetensors")
_DEFAULT_SECONDS = 300.0
# The notes of each folder's failed checkpoint write. They let the run attached to the error resume
# in that folder.
_FAILED_WRITES: dict[Path, Any] = {}


@final
class Checkpoints:
    """Where and how often `train` saves its run and history, so that the same call resumes them.

    A call whose folder holds checkpoints resumes from the newest intact one, and returns what an
    uninterrupted call would have. Give each call of `train` in a script a folder of its own. A
    folder of another experiment is refused, and so is one that another job is using.

    Args:
        folder: It is made if it is missing. Several processes must share it.
        every_steps: Save whenever the run's steps pass a multiple of this.
        every_seconds: Save this long after the last time. Without either, every 300 seconds.
            There is always a checkpoint at the end, at a Ctrl-C or SIGTERM, and at an error.
        keep: How many checkpoints to keep. Older ones are deleted once the newest is on disk.
        metadata: Your own notes for each checkpoint, as for `save`. Without any, a resumed call
            keeps those that it finds.

    Example:
        ```python
        checkpoints = rl.Checkpoints("runs/cartpole", every_steps=10_000, keep=2)
        assert checkpoints.latest() is None  # Until `rl.train(..., checkpoints=checkpoints)` saves.
        ```
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        every_steps: Count | None = None,
        every_seconds: float | int | None = None,
        keep: Count = 3,
        metadata: Mapping[str, Json] | None = None,
    ):
        self._metadata = as_json(metadata)
        self.folder = as_path(folder, "folder")
        self._keep = as_count(keep, "keep")
        self._steps = as_optional_count(every_steps, "every_steps")
        if every_seconds is None:
            if every_steps is None:
                every_seconds = _DEFAULT_SECONDS
            else:
                every_seconds = math.inf
        if not every_seconds >= 0:
            raise ValueError(f"`every_seconds` must be at least 0, got {every_seconds}.")
        self._seconds = every_seconds

    def latest(self) -> Path | None:
        """The newest checkpoint, from which `load` reads the run; `None` if there is none."""
        return next(iter(self._files()), None)

    def _files(self) -> list[Path]:
        """Lists the checkpoints, newest first."""
        names = filter(None, (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*")))
        return [self.folder / name[0] for name in sorted(names, key=lambda name: -int(name[1]))]

    def _subfolder(self, name: str) -> "Checkpoints":
        nested = copy.copy(self)
        nested.folder = self.folder / name
        return nested

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Creates the folder, and locks it against other jobs."""
        with contextlib.ExitStack() as stack:
            with raise_in_all("Opening the folder of checkpoints"):
                try:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    tempfile.TemporaryFile(dir=self.folder).close()
                except OSError as error:
                    error.add_note(f"Checkpoints cannot be written to {self.folder}: name another.")
                    raise
                if is_main_process():
                    stack.enter_context(locked(self.folder))
            yield

    def _clean_and_list(self) -> list[Path]:
        """Deletes unfinished checkpoints and lists the others. The folder must be locked."""
        with raise_in_all("Opening the folder of checkpoints"):
            if is_main_process():
                for partial in self.folder.glob(f".step-*{UNFINISHED}"):
                    partial.unlink()
        files = self._files()
        if np.ptp(all_gather(len(files))):
            raise RuntimeError(
                f"The processes see different files in {self.folder}: put it on a file system "
                "that all of them share."
            )
        return files

    def _failed_write_notes(self) -> Any:
        return _FAILED_WRITES.get(self.folder.resolve())

    def _write(self, run: AbstractRun, steps: int, notes: Any) -> None:
        """`notes` are the driver's `CheckpointNotes`."""
        path = self.folder / f"step-{steps:012d}.safetensors"
        if self._metadata is None:
            metadata = notes.metadata
        else:
            metadata = self._metadata
        _FAILED_WRITES[self.folder.resolve()] = notes
        save_with_notes(path, run, notes.to_flat(), metadata, notes.built_by)
        del _FAILED_WRITES[self.folder.resolve()]
        with raise_in_all("Deleting old checkpoints"):
            if is_main_process():
                for old in self._files()[self._keep :]:
                    old.unlink(missing_ok=True)
