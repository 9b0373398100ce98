"""Callbacks of `train` that write its history as it grows."""

import csv
import io
import re
import secrets
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, final

import numpy as np

from ..core._extras import import_extra
from ..core._processes import is_first
from ..training._files import PathLike, as_path
from ..training._history import History, measures, table
from ..training._tensors import replacing

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@\uff1d\uff0b\uff0d\uff20#'].*|[\t\r\n].*|\s*(true|false)\s*"
    rf"|(?=.*\d)([\d\s.,:/%$€£()+\-]|(?<=\d)(e|\s?[ap]m)|{_MONTH})+",
    re.IGNORECASE | re.DOTALL,
)


@final
class _Place:
    """How far a logger has come through a history, which it is shown again as it grows."""

    def __init__(self):
        self._seen = np.empty(0)

    def written(self, history: History) -> int:
        """How many of its records have been written: none, unless it has just grown."""
        count = self._seen.shape[-1]
        has_grown = history.steps.shape[-1] > count
        return count if has_grown and np.array_equal(history.steps[..., :count], self._seen) else 0

    def reach(self, history: History) -> None:
        self._seen = history.steps


@final
class CSVLogger:
    """Writes the table of `History.to_pandas` to a file, record by record.

    Rows that the file already has are kept if they are from earlier steps, and replaced otherwise.
    So a resumed or continued run leaves each row once, and a run that starts again starts the file
    again. Of several processes, only the first writes.

    Args:
        path: The file, in UTF-8. Missing folders are made.
        labels: Further columns by name: each one value, or one for each member. Text that a
            spreadsheet would read as a formula, a number or a date gets a leading apostrophe.
    """

    def __init__(self, path: PathLike, *, labels: Mapping[str, Any] | None = None):
        self._path, self._labels, self._place = as_path(path), dict(labels or {}), _Place()
        if self._path.is_dir():
            raise IsADirectoryError(f"{self._path} is a folder: name a file, such as `log.csv`.")

    def __call__(self, run: Any, history: History) -> None:
        columns, start = table(history, self._labels), self._place.written(history)
        if not is_first() or not history.steps.size:
            return
        if start and self._path.exists():
            with self._path.open("ab") as file:
                file.write(_encode(_rows(columns, start)))
        else:
            header = [_as_text(name) for name in columns]
            rows = [header, *self._earlier_rows(header, history), *_rows(columns, 0)]
            with replacing(self._path) as file:
                file.write(_encode(rows))
        self._place.reach(history)

    def _earlier_rows(self, header: list[str], history: History) -> list[list[str]]:
        if not self._path.exists() or not self._path.stat().st_size:
            return []
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            text = file.read()
        first_line = _encode([header]).decode()
        if not text.startswith((first_line, first_line.removesuffix("\r\n") + "\n")):
            raise FileExistsError(
                f"{self._path} is not a log with the columns {header}, and would be overwritten: "
                "delete it, or name another file."
            )
        first, at = history.steps[..., 0].ravel(), header.index("steps")
        # A process that was killed may have left part of a line.
        rows = csv.reader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        rows = [row for row in rows if len(row) == len(header) and row[0].isdecimal()]
        return [r for r in rows if int(r[0]) < len(first) and float(r[at]) < first[int(r[0])]]


def _rows(columns: dict[str, np.ndarray], start: int) -> Iterator[tuple[str, ...]]:
    return zip(*(map(_cell, np.moveaxis(x[..., start:], -1, 0).flat) for x in columns.values()))


def _cell(value: Any) -> str:
    if isinstance(value, int | float | np.number | np.bool_):
        return "" if value != value else str(value)
    return _as_text(value)


def _as_text(value: Any) -> str:
    text = "" if value is None else str(value)
    return "'" + text if _NOT_TEXT.fullmatch(text) else text


def _encode(rows: Iterable[Iterable[str]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


@final
class TensorBoardLogger:
    """Writes each member's history as a TensorBoard run. It needs the extra `tensorboard`.

    When a run resumes or starts again, TensorBoard drops the events that are written anew. Of
    several processes, only the first writes.

    Args:
        folder: What to give `tensorboard --logdir`. Each member gets a folder inside it.
        labels: By name, one value or one for each member. They go into the names of the runs,
            with the settings of a sweep.
    """

    def __init__(self, folder: PathLike, *, labels: Mapping[str, Any] | None = None):
        self._folder, self._labels = as_path(folder, "folder"), dict(labels or {})
        self._event = _from_tensorboardx("proto.event_pb2").Event
        self._checksum = _from_tensorboardx("record_writer").masked_crc32c
        self._place, self._name = _Place(), ""

    def __call__(self, run: Any, history: History) -> None:
        columns, start = table(history, self._labels), self._place.written(history)
        if not is_first() or not history.steps.size:
            return
        if not start:  # TensorBoard reads a folder's files in the order of their names.
            self._name = f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
        labels = {name: columns[name] for name in self._labels}
        labels |= history.settings if history.parent is None else {}
        scalars = {name: x for name, x in measures(history).items() if name not in labels}
        for number, i in enumerate(np.ndindex(history.steps.shape[:-1])):
            parts = [f"{name}={x[i][0]!s}" for name, x in labels.items()]
            folder = self._folder / _run_name(number, history.steps[..., 0].size, parts)
            self._append(folder, self._events({name: x[i] for name, x in scalars.items()}, start))
        self._place.reach(history)

    def _events(self, scalars: dict[str, np.ndarray], start: int) -> Iterator[Any]:
        steps, now = scalars.pop("steps").tolist(), time.time()
        if not start:
            yield self._event(wall_time=now, file_version="brain.Event:2")
            yield self._event(wall_time=now, step=steps[0], session_log={"status": "START"})
        for i in range(start, len(steps)):
            known = {name: float(x[i]) for name, x in scalars.items() if not np.isnan(x[i])}
            values = [{"tag": name, "simple_value": value} for name, value in known.items()]
            yield self._event(wall_time=now, step=steps[i], summary={"value": values})

    def _append(self, folder: Path, events: Iterable[Any]) -> None:
        """tensorboardX's own writer keeps a file and a thread open, which 1,000 members cannot."""
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / self._name).open("ab") as file:
            for data in (event.SerializeToString() for event in events):
                for part in (struct.pack("<Q", len(data)), data):
                    file.write(part + struct.pack("<I", self._checksum(part)))


def _from_tensorboardx(module: str) -> Any:
    return import_extra(f"tensorboardX.{module}", "tensorboard", "`TensorBoardLogger`")


def _run_name(number: int, members: int, labels: list[str]) -> str:
    """One folder's name, whatever the labels hold."""
    name = ",".join([f"member-{number:0{len(str(members - 1))}d}", *labels])
    return re.sub(r"[^\w=,.+\-]", "_", name).encode()[:200].decode(errors="ignore")
