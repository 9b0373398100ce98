"""The one criterion by which every library has solved CartPole."""

from common.serving import answer, peak_memory, versions
from common.sizes import SOLVE


def solve(advance, max_steps, memory=peak_memory):
    """Calls `advance()` until the task is solved, and tells the harness.

    Each call trains every seed for `SOLVE.interval` more steps, and gives their mean returns.
    """
    for steps in range(SOLVE.interval, max_steps + 1, SOLVE.interval):
        scores = sorted(map(float, advance()))
        middle = scores[len(scores) // 4 : -(len(scores) // 4)]
        if (score := sum(middle) / len(middle)) >= SOLVE.goal:
            return answer(remark=f"{steps:,} steps", versions=versions(), **memory())
    answer(failure=f"not solved in {steps:,} steps, at {score:.0f}", versions=versions())
