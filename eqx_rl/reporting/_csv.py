"""A callback of `train` that writes its history to a CSV file as it grows."""

import csv
import functools
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import final

import numpy as np

from ..backend._processes import is_main_process
from ..files._save import PathLike, as_path
from ..files._tensors import write_atomically
from ..training._callbacks import AbstractLogger
from ..training._history import INFO_GROUPS, History, span_of, table
from ._log import ANY_FINGERPRINT, AbstractLog, Records, Row, back_up

_NEWLINE = "\r\n"
_NUMBER = int, float, np.number, np.bool_
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@\uff1d\uff0b\uff0d\uff20#'].*|[\t\r\n].*|\s*(true|false)\s*"
    rf"|(?=.*\d)([\d\s.,:/%$€£()+\-]|(?<=\d)(e|\s?[ap]m)|{_MONTH})+",
    re.IGNORECASE | re.DOTALL,
)


@final
class CSVLogger(AbstractLogger):
    """Writes the table of `History.to_pandas` to a file, record by record.

    A resumed or continued run writes each row once. No row is lost: a log of another run, or one
    that was edited, is first copied to a name such as `log.earlier-1.csv`, with a warning. Under
    `jax.distributed`, only the first process writes.

    Args:
        path: The file, in UTF-8. Missing folders are made.
        labels: Further columns by name: each one value, or one for each member. Text that a
            spreadsheet would read as a formula, a number or a date gets a leading apostrophe.

    Example:
        ```python
        logger = rl.CSVLogger("logs/cartpole.csv", labels={"agent": "DQN"})
        callbacks = [logger]  # For `rl.train`.
        ```
    """

    def __init__(self, path: PathLike, *, labels: Mapping[str, object] | None = None):
        self._log = _CSVLog(as_path(path))
        self._labels = dict(labels or {})

    def __call__(self, run: object, history: History) -> None:
        columns = table(history, self._labels)
        if not is_main_process() or not history.steps.size:
            return
        columns = self._log.fit(columns, history)
        members = list(np.ndindex(history.steps.shape[:-1]))
        header = _line(map(_as_text, columns))
        _, *values = columns.values()

        def text(member: int, curve: int, record: int) -> str:
            return _line([str(curve), *(_cell(x[*members[member], record]) for x in values)])

        self._log.write(Records.of(history, slice(None), header, text))


@final
class _CSVLog(AbstractLog):
    """A CSV log. Its lines are compared as text, and never parsed."""

    def __init__(self, path: Path):
        AbstractLog.__init__(self, path.with_name(f".{path.name}.ledger"))
        self._path = path
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder: name a file, such as `log.csv`.")
        if not self._ledger.exists():
            self._refuse_other_file()

    def fit(self, columns: dict[str, np.ndarray], history: History) -> dict[str, np.ndarray]:
        """Lets a log go on although entries of the info have come or gone.

        Returns `columns` with the log's info columns first, and then any new ones.
        """
        span = span_of(history)
        signature = self._file_signature()
        is_known = signature is not None and signature == self._last_signature
        if is_known:
            rows = self._rows
        else:
            rows = self._read_ledger() if signature else []
        if rows:
            logged = next(csv.reader(io.StringIO(rows[0].text, newline="")))
        else:
            logged = []
        infos = [name for name in logged if name.startswith(INFO_GROUPS)]
        own = {name: x for name, x in columns.items() if not name.startswith(INFO_GROUPS)}
        first = _line(_cell(x.flat[0]) for x in own.values()).removesuffix(_NEWLINE) + ","
        is_rerun = any(row.text.startswith(first) for row in rows[1:2])
        is_same_run = is_rerun or span is None or span.start_steps.any()
        if not is_same_run or logged != [*map(_as_text, own), *infos]:
            return columns
        return own | dict.fromkeys(infos, np.full(history.steps.shape, np.nan)) | columns

    def _adopt_header(self, header: str) -> bool:
        if not self._rows or not (added := _added_infos(self._rows[0].text, header)):
            return False
        ending = "," * added + _NEWLINE
        self._rows = [Row(None, 0, header), *(_ending_in(ending, row) for row in self._rows[1:])]
        return True

    def _content(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def _refuse_other_file(self) -> None:
        if (content := self._content()).strip() and b"episode_return" not in content.lower():
            raise FileExistsError(
                f"{self._path} is not a log in UTF-8, since it has no column `episode_return`: "
                "move it away, or name another file."
            )

    def _file_signature(self) -> object:
        stat = self._path.stat() if self._path.exists() else None
        if stat and stat.st_size:
            return (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        return None

    def _recover_rows(self, records: Records) -> list[Row]:
        """Recovers a log that has exactly these members, each with a row at its starting step."""
        self._refuse_other_file()
        header, *lines = self._content().decode(errors="surrogateescape").splitlines() or [""]
        header += _NEWLINE
        if records.starts is None or _added_infos(header, records.header) is None:
            return []
        # A member's rows all start alike, up to the column `steps`.
        starts = [x[0] for x in records.starts]
        firsts = records.steps[:, 0].tolist()
        texts = [records.text(i, i, 0) for i in range(len(starts))]
        prefixes = [text[: text.index(f",{first},") + 1] for text, first in zip(texts, firsts)]
        wanted = tuple(f"{lead}{start}," for lead, start in zip(prefixes, starts))
        places = [i for i, line in enumerate(lines) if line.startswith(wanted)]
        if len(places) != len(starts) or any(x.startswith(f"{len(starts)},") for x in lines):
            return []
        earlier = "".join(line + _NEWLINE for line in lines[: places[-1] + 1])
        markers = [Row(i, start, "", ANY_FINGERPRINT) for i, start in enumerate(starts)]
        return [Row(None, 0, header), Row(None, 0, earlier), *markers]

    def _append(self, rows: list[Row]) -> None:
        with self._path.open("ab") as file:
            file.write(_bytes_of(rows))

    def _rewrite(self, rows: list[Row], dropped: list[Row]) -> None:
        old = self._content()
        new = _bytes_of(rows)
        if old == new:
            return
        known = (new + _bytes_of(row for row in dropped if row.partial)).splitlines()
        lost = set(old.splitlines()) - {b"", *known}
        header = old.partition(b"\r")[0]
        if added := _added_infos(header.decode(errors="surrogateescape"), rows[0].text):
            lost -= {header, *(line.removesuffix(b"," * added) for line in known)}
        # A process that was killed may have left part of a line.
        if len(lost) == 1 and old.endswith(part := next(iter(lost))):
            if any(line.startswith(part) for line in known):
                lost = set()
        if lost:
            save = functools.partial(write_atomically, content=old)
            back_up(self._path, lambda tag: f"{self._path.stem}.{tag}{self._path.suffix}", save)
        write_atomically(self._path, new)


def write_table(path: Path, columns: Mapping[str, Iterable[object]]) -> None:
    rows = [columns, *zip(*columns.values())]
    text = "".join(_line(map(_cell, row)) for row in rows)
    write_atomically(path, text.encode(errors="surrogateescape"))


def _added_infos(old: str, new: str) -> int | None:
    """How many columns of info the header `new` adds to `old`; `None` if it differs otherwise."""
    old, new = (x.removesuffix(_NEWLINE) + "," for x in (old, new))
    if not new.startswith(old):
        return None
    added = next(csv.reader(io.StringIO(new.removeprefix(old), newline="")), [""])[:-1]
    if all(name.startswith(INFO_GROUPS) for name in added):
        return len(added)
    return None


def _ending_in(ending: str, row: Row) -> Row:
    """Rows that were recovered without a ledger are kept as one text of many lines."""
    if row.curve is None:
        return row._replace(text=row.text.replace(_NEWLINE, ending))
    return row._replace(text=row.text and row.text.removesuffix(_NEWLINE) + ending)


def _bytes_of(rows: Iterable[Row]) -> bytes:
    return "".join(row.text for row in rows).encode(errors="surrogateescape")


def _cell(value: object) -> str:
    if isinstance(value, _NUMBER):
        return "" if value != value else str(value)
    return _as_text(value)


def _as_text(value: object) -> str:
    text = "" if value is None else str(value)
    return "'" + text if _NOT_TEXT.fullmatch(text) else text


def _line(cells: Iterable[str]) -> str:
    text = io.StringIO(newline="")
    csv.writer(text, lineterminator=_NEWLINE).writerow(cells)
    return text.getvalue()
