"""The progress bar."""

from typing import final

import numpy as np
from tqdm.auto import tqdm

from ._history import History


@final
class Progress:
    """Shows steps per member, their rate, the time left, and the members' latest returns."""

    def __init__(self, steps: int, *, show: bool):
        self._bar = tqdm(
            total=steps, desc="compiling", unit=" steps", unit_scale=True, disable=not show
        )

    def compiled(self) -> None:
        """Restarts the clock, so that compilation does not count towards the rate."""
        self._bar.set_description_str("training", refresh=False)
        self._bar.reset()

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def show(self, history: History) -> None:
        returns = history.episode_return[..., -1].ravel()
        returns = returns[np.isfinite(returns)]
        parts = []
        if returns.size:
            spread = f" ({returns.min():.4g} to {returns.max():.4g})" if returns.size > 1 else ""
            parts.append(f"return {returns.mean():.4g}{spread}")
        if diverged := history.diverged[..., -1].sum():
            parts.append(f"{diverged} diverged")
        self._bar.set_postfix_str(", ".join(parts), refresh=False)

    def close(self) -> None:
        self._bar.close()
