"""The observations of MiniGrid and BabyAI: a mission as text, and a grid of codes."""

import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import numpy as np

from ..core._spaces import Box

PREFIXES = "MiniGrid-", "BabyAI-", "minigrid:"
"""The beginnings of the names that `import minigrid` registers."""

_WORD = re.compile(r"\w+")
_MOST_MISSIONS = 100_000
_LARGEST_GRID = 25  # Cells a side. The smallest pictures of a grid have more pixels than that.
# BabyAI's space declares no missions. Its grammar has these words, and its longest sentence joins
# four orders to put one object next to another, each object with a place such as "in front of you".
_BABYAI_WORDS = """a after and ball behind blue box door front go green grey in key left next object
of on open pick purple put red right the then to up yellow you your""".split()  # noqa: SIM905
_BABYAI_LENGTH = 72


def is_mission_space(space: object) -> bool:
    missions = sys.modules.get("minigrid.core.mission")  # Without it, there can be no such space.
    return missions is not None and isinstance(space, missions.MissionSpace)


def has_mission(space: Any) -> bool:
    """Whether a Gymnasium space is a `Dict` with MiniGrid's `mission`."""
    from gymnasium import spaces

    return isinstance(space, spaces.Dict) and is_mission_space(space.get("mission"))


def has_grid(parts: Mapping[str, Any]) -> bool:
    """Whether the `image` among the parts of a Gymnasium `Dict` is MiniGrid's grid of codes.

    Those go up to 10, but their space says 255. As bytes they would be divided by that, and pass
    through `Normalized` as pixels do, which leaves a network little signal. So we give floats.
    """
    if not is_mission_space(parts.get("mission")) or "image" not in parts:
        return False
    shape = parts["image"].shape
    return len(shape) == 3 and max(shape[:2]) <= _LARGEST_GRID


@final
class Missions:
    """Writes a mission as booleans `[length, words]`: a one-hot row for each word, and then zeros.

    Attributes:
        words: The vocabulary, in the order of the columns.
        space: The space of the result.
    """

    def __init__(self, words: Sequence[str], length: int):
        self.words = sorted(words)
        self.space = Box(False, True, (length, len(words)), bool, layout="flat")
        self.encode = functools.lru_cache(1024)(self._encode)

    def _encode(self, mission: object) -> np.ndarray:
        if not isinstance(mission, str):
            raise ValueError(f"The environment's mission must be text, got {mission!r}.")
        words = _words_of(mission)
        length, _ = self.space.shape
        if unknown := set(words) - set(self.words):
            raise _not_declared(mission, f"the word {min(unknown)!r}")
        if len(words) > length:
            raise _not_declared(mission, f"more than {length} words")
        rows = np.zeros(self.space.shape, bool)
        for row, word in zip(rows, words):
            row[self.words.index(word)] = True
        return rows

    def encode_all(self, missions: Any, leading: tuple[int, ...]) -> np.ndarray:
        """One mission, or with one `leading` axis a sequence of them."""
        if leading:
            return np.array([self.encode(mission) for mission in missions])
        return self.encode(missions).copy()


def missions_of(space: Any) -> Missions:
    """The encoding for a `MissionSpace`, with the words of all the missions that it declares."""
    if type(space).__name__ == "BabyAIMissionSpace":
        return _BABYAI
    return _declared(space.mission_func, tuple(map(tuple, space.ordered_placeholders or ())))


@functools.lru_cache(64)
def _declared(write: Callable[..., str], placeholders: tuple[tuple[str, ...], ...]) -> Missions:
    count = math.prod(map(len, placeholders))
    if count > _MOST_MISSIONS:
        raise ValueError(
            f"The `MissionSpace` has {count:,} missions, and at most {_MOST_MISSIONS:,} are read "
            "for their words. Encode the mission yourself, in a `gymnasium.ObservationWrapper`."
        )
    missions = [_words_of(write(*choice)) for choice in itertools.product(*placeholders)]
    # An empty mission still needs an array with a size.
    words = set(itertools.chain(*missions)) or {""}
    return Missions(list(words), max(1, *map(len, missions)))


def _words_of(mission: str) -> list[str]:
    return _WORD.findall(mission.lower())


def _not_declared(mission: str, cause: str) -> ValueError:
    return ValueError(
        f"The mission {mission!r} has {cause}, unlike any that its `MissionSpace` declares. Give "
        "that space a `mission_func` and `ordered_placeholders` that can write it."
    )


_BABYAI = Missions(_BABYAI_WORDS, _BABYAI_LENGTH)
