"""What all adapters of one Gymnasium object have to share.

A run and `evaluate` may each wrap the same object. Each must then know whether the other has
episodes under way in it, and the object itself cannot say.
"""

import dataclasses
import weakref
from typing import Any, final

import numpy as np

from ._objects import is_vector


@final
@dataclasses.dataclass
class Usage:
    """How a Gymnasium object has been used so far.

    Attributes:
        resetting: The environments whose next step will be a reset.
        latest_reset: A mark, by which a pool sees that another has reset them since it did.
        is_paused: Whether a run has had episodes under way since then.
        gives_mask: By the names of the wrappers around it, whether its `reset` gave a mask.
    """

    resetting: np.ndarray
    latest_reset: object = None
    is_paused: bool = False
    gives_mask: dict[tuple[str, ...], bool] = dataclasses.field(default_factory=dict)


# A `WeakKeyDictionary` would hash and compare its keys, which a user's class may redefine.
_USAGES: dict[int, Usage] = {}


def usage_of(env: Any) -> Usage:
    """The one record of the environment inside any wrappers. It lasts as long as that does."""
    inner = env.unwrapped
    if id(inner) not in _USAGES:
        size = inner.num_envs if is_vector(inner) else 1
        _USAGES[id(inner)] = Usage(np.zeros(size, bool))
        weakref.finalize(inner, _USAGES.pop, id(inner))
    return _USAGES[id(inner)]
