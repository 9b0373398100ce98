"""What has been measured of a workload, and its file."""

import dataclasses
import json

from common.harness import Result

_SECONDS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


@dataclasses.dataclass
class Record:
    """`results` are by role, as the workload's contenders are."""

    title: str
    unit: str
    per: str
    flops: int | None
    machine: dict
    side_by_side: bool
    results: dict[str, list[Result]]

    @property
    def ours(self):
        return self.results["ours"][0]

    @property
    def best_peer(self):
        """The fastest that ran, or `None`."""
        ran = [result for result in self.results["peer"] if not result.failure]
        return min(ran, key=lambda result: result.cost, default=None)

    def time(self, result):
        """In this workload's unit."""
        return result.cost / _SECONDS[self.unit]

    def ratio(self, result):
        """Its time over ours, or `None` if either is missing."""
        return None if result.failure or self.ours.failure else result.over(self.ours)


def rounded(x):
    """Three significant digits, or the whole part if that is longer."""
    return f"{x:,.0f}" if x >= 99.95 else f"{x:#.3g}"


def save(path, records):
    plain = {name: dataclasses.asdict(record) for name, record in records.items()}
    path.write_text(json.dumps(plain, indent=1) + "\n")


def load(path):
    records = json.loads(path.read_text()) if path.exists() else {}
    for record in records.values():
        by_role = record["results"].items()
        record["results"] = {role: [Result(**r) for r in results] for role, results in by_role}
    return {name: Record(**record) for name, record in records.items()}
