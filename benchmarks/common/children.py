"""Running pieces of work in processes of their own, which may fail without harm to the rest."""

import concurrent.futures
import json
import re
import subprocess
import sys

from common.serving import TAG


def answer_of(command, environment, timeout=None):
    """What the process gave to `serving.answer`, or a line that says why it gave nothing."""
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return f"not finished in {timeout:.0f} s"
    for line in done.stdout.splitlines():
        if line.startswith(TAG):
            return json.loads(line.removeprefix(TAG))
    return cause_of_death(done.stderr, done.returncode)


def cause_of_death(errors, status):
    """Prints what a process wrote to its standard error, and sums that up in a short line."""
    print(errors, file=sys.stderr)
    exceptions = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", errors, re.MULTILINE)
    return exceptions[-1][:120] if exceptions and status > 0 else f"exit status {status}"


def as_they_end(f, items, jobs):
    """Yields each item and `f(item)`, of which `jobs` run at once."""
    pool = concurrent.futures.ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(f, item): item for item in items}
        for future in concurrent.futures.as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
