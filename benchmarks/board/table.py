"""The scoreboard as Markdown."""

from common.harness import COLD_SECONDS
from common.markdown_table import markdown_table

from .record import rounded

COLUMNS = [
    "Workload",
    "eqx_rl",
    "Best peer",
    "Peer over ours",
    "Others (over ours)",
    "Limit",
    "Ours over limit",
    "Compilation, s: ours / peer",
    "Peak memory, MiB: ours / peer",
]
METHOD = (
    "A time is the median of rounds in which the contenders take turns, and a ratio is the median "
    "of the ratios within each round. Solving includes imports and compilation, and a contender "
    f"leaves its rounds once they have taken {COLD_SECONDS} s. A sharded peer has been spread over "
    "the devices by this benchmark, not by itself."
)
MEMORY = {
    "cpu": "Memory is the peak resident size of the process.",
    "gpu": "Memory is the peak in use on the GPU.",
}


def table(records):
    platform = records[0].machine["platform"]
    notes = [METHOD, MEMORY[platform]]
    if any(record.side_by_side for record in records):
        notes.append("Compilation times were taken side by side, and so are longer than alone.")
    parts = [
        f"# Scoreboard on a {platform.upper()}",
        "`benchmarks/scoreboard.py` writes this page. "
        "[Benchmarks](../../docs/benchmarks.md) explains it.",
        header(records),
        f"![The table below as a chart](scoreboard-{platform}.png)",
        markdown_table(COLUMNS, map(row, records)),
        " ".join(notes),
    ]
    return "\n\n".join(parts) + "\n"


def header(records):
    machines = dict.fromkeys("{hardware}, with {versions}".format(**r.machine) for r in records)
    versions = {}
    for record in records:
        for result in (result for results in record.results.values() for result in results):
            for package, version in result.versions.items():
                versions.setdefault(package, set()).add(version)
    listed = (f"{name} {' and '.join(sorted(versions[name]))}" for name in sorted(versions))
    return f"Measured on {'; '.join(machines)}. The contenders had {', '.join(listed)}."


def row(record):
    ours, best, (limit,) = record.ours, record.best_peer, record.results.get("limit", [None])
    others = [*record.results["peer"], *record.results.get("reference", [])]
    pair = [ours] if best is None else [ours, best]
    return [
        f"{record.title}: {record.unit} per {record.per}",
        outcome(record, ours),
        named(record, best) if best else "none ran",
        times(record.ratio(best)) if best else "",
        "<br>".join(named_with_ratio(record, other) for other in others if other is not best),
        limit_cell(record, limit) if limit else "",
        times(1 / ratio) if limit and (ratio := record.ratio(limit)) else "",
        " / ".join(map(compilation, pair)),
        " / ".join(memory(record, result) for result in pair),
    ]


def outcome(record, result):
    if result.failure:
        return f"unavailable: {result.failure}"
    remarks = [result.remark] if result.remark else []
    if len(result.costs) == 1:
        remarks.append("one round")
    if off_the_gpu(record, result):
        remarks.append("on the CPU")
    return ", ".join([rounded(record.time(result)), *remarks])


def named(record, result):
    return f"{result.name}: {outcome(record, result)}"


def named_with_ratio(record, result):
    ratio = record.ratio(result)
    return named(record, result) + (f" ({times(ratio)})" if ratio else "")


def times(ratio):
    return "" if ratio is None else f"{rounded(ratio)}\N{MULTIPLICATION SIGN}"


def limit_cell(record, limit):
    if limit.failure or not record.flops:
        return named(record, limit)
    work, rate = rounded(record.flops / 1e6), rounded(record.flops / limit.cost / 1e9)
    return f"{work} MFLOP at {rate} GFLOP/s: {outcome(record, limit)}"


def compilation(result):
    return "-" if result.compile_seconds is None else f"{result.compile_seconds:.1f}"


def memory(record, result):
    if result.peak_bytes is None or off_the_gpu(record, result):
        return "-"
    return f"{result.peak_bytes / 2**20:,.0f}"


def off_the_gpu(record, result):
    return record.machine["platform"] == "gpu" and not result.on_gpu
