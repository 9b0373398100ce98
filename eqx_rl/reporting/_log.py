"""The logic that loggers share: merging a history with the rows that are already in a log.

Each log has a hidden ledger file, with every row as it was written and the fingerprint of the run
that it came from. Only the ledger is read back, so users may edit or re-save the log.
"""

import abc
import collections
import dataclasses
import itertools
import json
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, final

import numpy as np

from ..files._tensors import write_atomically
from ..training._history import History, span_of

ANY_FINGERPRINT = -1
RowText = Callable[[int, int, int], str]


class Row(NamedTuple):
    """A line of a ledger. Old ledgers must stay readable, so add fields last, with a default.

    Attributes:
        curve: The member's number in the log; `None` for a header.
        steps: The steps at the record.
        text: The row as it appears in the log.
        fingerprint: The member's fingerprint at the record, or 0 if it is unknown.
        partial: Whether a stop cut the record short.
        time: When it was logged.
    """

    curve: int | None
    steps: int
    text: str
    fingerprint: int = 0
    partial: bool = False
    time: float = 0.0


@final
@dataclasses.dataclass(frozen=True)
class Records:
    """The records of some members of a history, numbered from 0, to be written to one log.

    Attributes:
        header: What the log starts with. Histories with different headers never share a log.
        text: `text(member, curve, record)` is the row for a record, under the number `curve`.
        steps: `[members, records]`.
        starts: For each member, the steps and the fingerprint at which the history begins. A
            `History` that was made by hand has none.
        ends: Each member's fingerprint at the last record.
        partial: Whether a stop cut the last record short.
    """

    header: str
    text: RowText
    steps: np.ndarray
    starts: list[tuple[int, int]] | None
    ends: list[int]
    partial: bool

    @staticmethod
    def of(history: History, members: slice, header: str, text: RowText) -> "Records":
        steps = history.steps.reshape(-1, history.steps.shape[-1])[members]
        span = span_of(history)
        if span is None:
            return Records(header, text, steps, None, [0] * len(steps), history.interrupted)
        columns = span.start_steps, span.start_fingerprint, span.end_fingerprint
        first, start, end = (x.ravel()[members].tolist() for x in columns)
        return Records(header, text, steps, list(zip(first, start)), end, span.partial)

    def rows(self, record: int, curves: list[int]) -> list[Row]:
        is_last = record == self.steps.shape[1] - 1
        now = time.time()
        steps = self.steps[:, record].tolist()
        ends = self.ends if is_last else [0] * len(curves)
        partial = is_last and self.partial
        return [
            Row(curve, steps[i], self.text(i, curve, record), ends[i], partial, now)
            for i, curve in enumerate(curves)
        ]


class AbstractLog(abc.ABC):
    """A file or folder that holds one run, or one population, with each record once."""

    def __init__(self, ledger: Path):
        self._ledger = ledger
        self._last_signature = None
        self._rows: list[Row] = []
        self._curves: list[int] = []
        # For each curve, the logged rows that the history has not reached yet.
        self._unmatched: dict[int | None, collections.deque[Row]] = {}
        self._seen = 0
        self._last_seen = []

    @abc.abstractmethod
    def _file_signature(self) -> object:
        """Returns a value that changes whenever the log does; `None` if there is no log."""

    def _recover_rows(self, records: Records) -> list[Row]:
        """Recovers the rows that `records` continue from a log that has lost its ledger."""
        return []

    def _adopt_header(self, header: str) -> bool:
        """Widens the rows if `header` only adds columns that may appear late. Says if it did."""
        return False

    @abc.abstractmethod
    def _append(self, rows: list[Row]) -> None:
        """Appends rows to a log that has not changed since this object last wrote it."""

    @abc.abstractmethod
    def _rewrite(self, rows: list[Row], dropped: list[Row]) -> None:
        """Replaces the log with `rows`. Any other content but partial rows is backed up first."""

    def write(self, records: Records) -> None:
        signature = self._file_signature()
        is_stale = signature is None or signature != self._last_signature
        dropped = []
        self._last_signature = None  # Stays `None` if the write fails.
        if is_stale:
            exists = signature is not None
            if exists:
                self._rows = self._read_ledger() or self._recover_rows(records)
            else:
                self._rows = []
        is_stale |= self._adopt_header(records.header)
        if is_stale or not self._extends_last_history(records):
            dropped = self._align(records)
        added = []
        for record in range(self._seen, records.steps.shape[1]):
            rows = records.rows(record, self._curves)
            if not all(map(self._is_consistent, rows)):
                dropped += self._drop_unmatched()
            new = [row for row in rows if not self._pop_if_logged(row)]
            self._rows += new
            added += new
            self._seen = record + 1
            self._last_seen = [row.text for row in rows]
        if is_stale or dropped:
            self._rewrite(self._rows, dropped)
            write_atomically(self._ledger, _encode(self._rows))
        elif added:
            with self._ledger.open("ab") as file:
                file.write(_encode(added))
            self._append(added)
        self._last_signature = self._file_signature()

    def _read_ledger(self) -> list[Row]:
        try:  # A process that was killed may have left part of a line at the end.
            return [Row(*json.loads(line)) for line in self._ledger.read_bytes().split(b"\n")[:-1]]
        except (FileNotFoundError, RecursionError, TypeError, ValueError):
            return []

    def _extends_last_history(self, records: Records) -> bool:
        """Whether this is the history of the last call, with further records."""
        members, count = records.steps.shape
        if members != len(self._curves) or not 0 < self._seen < count or self._rows[-1].partial:
            return False
        return [row.text for row in records.rows(self._seen - 1, self._curves)] == self._last_seen

    def _align(self, records: Records) -> list[Row]:
        """Finds each member's curve and position. Removes and returns another run's rows."""
        members = len(records.steps)
        dropped = []
        curves = {row.curve for row in self._rows} - {None}
        starts = records.starts or self._guess_starts(records)
        continued = self._continued_curves(starts, len(curves) == members)
        has_header = bool(self._rows) and self._rows[0].text == records.header
        if not has_header or (continued is None and curves != set(range(members))):
            dropped = self._rows
            self._rows = [Row(None, 0, records.header)]
            continued = None
        begins: dict[int | None, int]
        if continued is None:  # Match from the first row, since this may be a rerun.
            self._curves = list(range(members))
            begins = dict.fromkeys([None, *range(members)], -1)
        else:
            self._curves = continued
            begins = {c: x[0] for c, x in zip(continued, starts)}
        self._seen = 0
        self._unmatched = {curve: collections.deque() for curve in begins}
        for row in self._rows[1:]:
            if row.steps > begins.get(row.curve, np.inf):
                self._unmatched[row.curve].append(row)
        return dropped

    def _guess_starts(self, records: Records) -> list[tuple[int, int]]:
        """Treats a hand-built history as a continuation if it begins after the log's end."""
        ends = {row.curve: row.steps for row in self._rows}
        firsts = enumerate(records.steps[:, 0].tolist())
        return [(ends[i] if ends.get(i, first) < first else 0, 0) for i, first in firsts]

    def _continued_curves(self, starts: list[tuple[int, int]], same_size: bool) -> list[int] | None:
        """For each member, the curve that has a row where it begins; `None` if any has none."""
        wanted = {steps for steps, _ in starts}
        logged = {}
        for row in self._rows:
            if row.steps in wanted and row.curve is not None:
                logged[row.curve, row.steps] = row.fingerprint
        owners = {(steps, hash_): curve for (curve, steps), hash_ in logged.items() if hash_ > 0}

        def find(member: int, steps: int, fingerprint: int) -> int | None:
            own = logged.get((member, steps))
            if fingerprint and own == fingerprint:
                return member
            if own is not None and (own == ANY_FINGERPRINT or not fingerprint):
                return member if same_size else None
            return owners.get((steps, fingerprint))

        found = [x for i, start in enumerate(starts) if (x := find(i, *start)) is not None]
        return found if len(set(found)) == len(starts) else None

    def _is_consistent(self, row: Row) -> bool:
        unmatched = self._unmatched[row.curve]
        return not unmatched or unmatched[0].text == row.text

    def _pop_if_logged(self, row: Row) -> bool:
        """Returns whether the log already has this row, and if so marks it as matched."""
        return bool(self._unmatched[row.curve] and self._unmatched[row.curve].popleft())

    def _drop_unmatched(self) -> list[Row]:
        """Removes and returns unmatched rows: those of another run or an abandoned branch."""
        dropped = [row for rows in self._unmatched.values() for row in rows]
        gone = set(map(id, dropped))
        self._rows = [row for row in self._rows if id(row) not in gone]
        self._unmatched = {curve: collections.deque() for curve in self._unmatched}
        return dropped


def _encode(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def back_up(log: Path, name: Callable[[str], str], move: Callable[[Path], object]) -> None:
    """Calls `move` with the first unused backup path for `log`, and warns about it."""
    paths = (log.with_name(name(f"earlier-{i}")) for i in itertools.count(1))
    move(path := next(path for path in paths if not path.exists()))
    message = f"{log} held rows that are not this run's, or was edited. It is kept as {path.name}."
    warnings.warn(message, stacklevel=2)
