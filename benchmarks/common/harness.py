"""Timing contenders side by side.

Each contender lives in a process of its own, so that peers can have other versions of JAX. All
compile first and then take turns: a slow spell of the machine hits them alike.
"""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from common.children import cause_of_death
from common.machine import SHARING, cores
from common.peers import Peer, Unavailable
from common.serving import TAG

HERE = Path(__file__).parents[1]
COLD_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Contender:
    """A script of `contenders/`, and its settings.

    One that is `cold` starts anew at each turn, and is timed from there to its only answer. It
    takes no more turns once they add up to `COLD_SECONDS`.
    """

    name: str
    script: str
    settings: dict = dataclasses.field(default_factory=dict)
    peer: Peer | None = None
    cold: bool = False


@dataclasses.dataclass
class Result:
    """What a contender has shown. `costs` are its seconds for one unit of work, in each round."""

    name: str
    costs: list[float] = dataclasses.field(default_factory=list)
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    on_gpu: bool = False
    versions: dict = dataclasses.field(default_factory=dict)
    remark: str | None = None
    failure: str | None = None

    @property
    def cost(self):
        return statistics.median(self.costs)

    def over(self, other):
        """The median of the ratios of the costs within each round."""
        return statistics.median(a / b for a, b in zip(self.costs, other.costs))


class Entry:
    """A contender's process. If anything goes wrong, `result.failure` says what."""

    def __init__(self, contender, seconds, timeout):
        self.contender, self.seconds, self.timeout = contender, seconds, timeout
        self.result, self._python, self._process = Result(contender.name), sys.executable, None
        self._script = str(HERE / "contenders" / contender.script)

    def install(self):
        if self.contender.peer:
            with self._noting_failure():
                self._python = self.contender.peer.python()

    def warm_up(self):
        if self.result.failure:
            return
        with self._noting_failure():
            if self.contender.cold:  # Imports alone, so that no turn has to make Python's bytecode.
                command = [self._python, "-c", f"import runpy; runpy.run_path({self._script!r})"]
                subprocess.run(command, env=environment(), capture_output=True)
            else:
                self._start()
                self._note(self._answer())

    def take_turn(self):
        if self.result.failure or (self.contender.cold and sum(self.result.costs) >= COLD_SECONDS):
            return
        with self._noting_failure():
            if self.contender.cold:
                began = time.perf_counter()
                self._start()
                facts = self._answer()
                self.result.costs.append(time.perf_counter() - began)
                self.stop()
            else:
                print(self.seconds, file=self._process.stdin, flush=True)
                facts = self._answer()
                self.result.costs.append(facts.pop("seconds_per_unit"))
            self._note(facts)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._errors.close()

    def _start(self):
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [self._python, self._script, json.dumps(self.contender.settings)],
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def _answer(self):
        watchdog = threading.Timer(self.timeout, self._process.send_signal, [signal.SIGALRM])
        watchdog.start()
        try:
            for line in self._process.stdout:
                if line.startswith(TAG):
                    return json.loads(line.removeprefix(TAG))
        finally:
            watchdog.cancel()
        raise Unavailable(self._last_words())

    def _last_words(self):
        status = self._process.wait()
        self._errors.seek(0)
        if status == -signal.SIGALRM:
            return f"no answer in {self.timeout:g} s"
        return cause_of_death(self._errors.read(), status)

    def _note(self, facts):
        self.result = dataclasses.replace(self.result, **facts)

    @contextlib.contextmanager
    def _noting_failure(self):
        try:
            yield
        except (Unavailable, OSError) as error:
            self.result.failure = getattr(error, "strerror", None) or str(error)
            print(f"{self.result.name} is unavailable: {self.result.failure}", flush=True)


def environment():
    """One CPU device for each core, Python's bytecode as usual, and no compilation cache."""
    paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        **SHARING,
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONDONTWRITEBYTECODE": "",
        "JAX_NUM_CPU_DEVICES": str(cores()),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    }


@contextlib.contextmanager
def ready(contenders, *, seconds=1.0, jobs=1, timeout=900):
    """Entries that have compiled, `jobs` at a time, and whose turns will take about `seconds`."""
    entries = [Entry(contender, seconds, timeout) for contender in contenders]
    for entry in entries:
        entry.install()
    pool = concurrent.futures.ThreadPoolExecutor(jobs)
    try:
        list(pool.map(Entry.warm_up, entries))
        yield entries
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for entry in entries:
            entry.stop()


def race(entries, *, rounds):
    """Lets the entries take turns, which fills in their results."""
    for _ in range(rounds):
        for entry in entries:
            entry.take_turn()


def compare(contenders, *, rounds, unit):
    """Prints each contender's time for one `unit` of work, and its ratio to the first one's."""
    with ready(contenders) as entries:
        race(entries, rounds=rounds)
    first = entries[0].result
    print(f"\n| Contender | µs per {unit} (range) | Ratio | Compile, s |\n|---|---|---|---|")
    for result in (entry.result for entry in entries):
        if result.failure:
            print(f"| {result.name} | unavailable: {result.failure} | | |")
            continue
        low, median, high = (1e6 * x for x in (min(result.costs), result.cost, max(result.costs)))
        times = f"{median:,.1f} ({low:,.1f} to {high:,.1f})"
        ratio = "" if first.failure else f"{result.over(first):.2f}"
        print(f"| {result.name} | {times} | {ratio} | {result.compile_seconds:.1f} |", flush=True)
