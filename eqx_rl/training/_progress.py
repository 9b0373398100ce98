"""The progress bar."""

from typing import final

import numpy as np
from tqdm.auto import tqdm

from ..backend._processes import is_main_process
from ._history import History


@final
class Progress:
    """Shows steps per member, their rate, the time left, and the members' latest returns."""

    def __init__(self, steps: int, label: str | None):
        self._label = label
        show = label is not None and is_main_process()
        self._bar = tqdm(
            desc="compiling",
            total=steps,
            unit=" steps",
            unit_scale=True,
            leave=None,  # Below another bar, such as that of `tune`, it vanishes at its end.
            disable=not show,
        )

    def compiled(self, made: int) -> None:
        """Restarts the clock, so that the rate excludes compilation and the steps `made` before."""
        self._bar.set_description_str(self._label, refresh=False)
        self._bar.reset()
        self._bar.initial = self._bar.n = self._bar.last_print_n = made

    def reach(self, made: int) -> None:
        self._bar.update(made - self._bar.n)

    def show(self, history: History) -> None:
        returns = history.episode_return[..., -1].ravel()
        returns = returns[np.isfinite(returns)]
        parts = []
        if returns.size:
            if returns.size > 1:
                spread = f" ({returns.min():.4g} to {returns.max():.4g})"
            else:
                spread = ""
            parts.append(f"return {returns.mean():.4g}{spread}")
        if history.evaluation is None:
            scores = {}
        else:
            scores = {"evaluation": history.evaluation}
        for name, values in (scores | history.evaluations).items():
            if np.isfinite(values[..., -1]).any():
                parts.append(f"{name} {np.nanmean(values[..., -1]):.4g}")
        if diverged := history.diverged[..., -1].sum():
            parts.append(f"{diverged} diverged")
        self._bar.set_postfix_str(", ".join(parts), refresh=False)

    def close(self) -> None:
        self._bar.close()
