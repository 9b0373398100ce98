"""A callback of `train` that writes its history as TensorBoard's events."""

import dataclasses
import json
import os
import re
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, final

import numpy as np

from ..backend._processes import is_main_process
from ..files._save import PathLike, as_path
from ..support._extras import import_extra
from ..training._callbacks import AbstractLogger
from ..training._history import INFO_GROUPS, History, short_columns, table
from ._log import AbstractLog, Records, Row, back_up

_PREFIX = "events.out.tfevents."
_SUFFIX = ".eqx_rl"


@final
class TensorBoardLogger(AbstractLogger):
    """Writes each member's history as a TensorBoard run. It needs the extra `tensorboard`.

    A resumed or continued run leaves each record once. No record is lost: the events of another
    run are first moved to a folder such as `member-0.earlier-1`, with a warning. Of several
    processes, only the first writes.

    Args:
        folder: What to give `tensorboard --logdir`. Each member gets a folder inside it.
        labels: By name, one value or one for each member. They go into the names of the runs,
            with the settings of a sweep.
    """

    def __init__(self, folder: PathLike, *, labels: Mapping[str, object] | None = None):
        self._folder = as_path(folder, "folder")
        self._labels = dict(labels or {})
        self._logs: dict[str, _EventLog] = {}
        _from_tensorboardx("proto.event_pb2")

    def __call__(self, run: object, history: History) -> None:
        columns = table(history, self._labels)
        if not is_main_process() or not history.steps.size:
            return
        labels = {name: columns[name] for name in self._labels}
        scalars = short_columns(history)
        if history.parent is None:  # A sweep's settings name its runs, and are no curves.
            labels |= history.settings
            scalars = short_columns(dataclasses.replace(history, settings={}))
        scalars = {name: x.reshape(-1, x.shape[-1]) for name, x in scalars.items()}
        for number, i in enumerate(np.ndindex(history.steps.shape[:-1])):
            parts = [f"{name}={x[i][0]!s}" for name, x in labels.items()]
            name = _run_name(number, history.steps[..., 0].size, parts)
            if name not in self._logs:
                self._logs[name] = _EventLog(self._folder / name)

            def text(member: int, curve: int, record: int, row: int = number) -> str:
                values = {tag: float(x.item(row, record)) for tag, x in scalars.items()}
                # A row must read the same after an entry of the info has first appeared.
                kept = [
                    x for x in values.items() if x[1] == x[1] or not x[0].startswith(INFO_GROUPS)
                ]
                return json.dumps(dict(kept))

            self._logs[name].write(Records.of(history, slice(number, number + 1), "", text))


@final
class _EventLog(AbstractLog):
    """One member's event files. tensorboardX's writer needs a thread each, too many for 1,000."""

    def __init__(self, folder: Path):
        AbstractLog.__init__(self, folder / ".ledger")
        self._folder = folder
        self._file = folder / "none yet"
        self._event = _from_tensorboardx("proto.event_pb2").Event
        self._checksum = _from_tensorboardx("record_writer").masked_crc32c

    def _files(self, ending: str = "") -> list[Path]:
        paths = self._folder.iterdir() if self._folder.exists() else ()
        return sorted(x for x in paths if x.name.startswith(_PREFIX) and x.name.endswith(ending))

    def _file_signature(self) -> object:
        try:  # Any other writer first deletes or moves this object's file, so its size is enough.
            return self._file, os.path.getsize(self._file)
        except FileNotFoundError:
            return self._files(_SUFFIX) or None

    def _append(self, rows: list[Row]) -> None:
        self._write(map(self._summary, rows))

    def _rewrite(self, rows: list[Row], dropped: list[Row]) -> None:
        has_ledger = bool(self._files(_SUFFIX) and self._read_ledger())
        old = self._files(_SUFFIX) if has_ledger else self._files()
        if old and (not has_ledger or any(row.text and not row.partial for row in dropped)):
            name = self._folder.name
            back_up(self._folder, lambda tag: f"{name}.{tag}", lambda to: _move(old, to))
        # A running TensorBoard reads files in the order of their names, and forgets all at START.
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file = self._folder / f"{_PREFIX}{time.time():.6f}{_SUFFIX}"
        version = self._event(wall_time=rows[1].time, file_version="brain.Event:2")
        start = self._event(wall_time=rows[1].time, step=0, session_log={"status": "START"})
        self._write([version, start, *map(self._summary, rows[1:])])
        for path in old:
            path.unlink(missing_ok=True)

    def _summary(self, row: Row) -> Any:
        scalars = [(tag, x) for tag, x in json.loads(row.text).items() if x == x and tag != "steps"]
        values = [{"tag": tag, "simple_value": x} for tag, x in scalars]
        return self._event(wall_time=row.time, step=row.steps, summary={"value": values})

    def _write(self, events: Iterable[Any]) -> None:
        encoded = (event.SerializeToString() for event in events)
        parts = (part for data in encoded for part in (struct.pack("<Q", len(data)), data))
        content = b"".join(part + struct.pack("<I", self._checksum(part)) for part in parts)
        with self._file.open("ab") as file:
            file.write(content)


def _move(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    for path in files:
        path.rename(folder / path.name)


def _from_tensorboardx(module: str) -> ModuleType:
    return import_extra(f"tensorboardX.{module}", "tensorboard", "`TensorBoardLogger`")


def _run_name(number: int, members: int, labels: list[str]) -> str:
    """Returns a member's folder name, with unsafe characters replaced and its length limited."""
    name = ",".join([f"member-{number:0{len(str(members - 1))}d}", *labels])
    return re.sub(r"[^\w=,.+\-]", "_", name).encode()[:200].decode(errors="ignore")
