"""A preset's own values for the keywords that it passes on."""

from collections.abc import Mapping
from typing import Any

from ..support._types import Number

# The part that each of these settings belongs to. An agent refuses one beside a part of the user's.
_PARTS = {
    "bc_alpha": "policy_loss",
    "clip": "policy_loss",
    "epsilon": "exploration",
    "lambda_": "td_target",
    "normalize_bc": "policy_loss",
    "pessimism": "td_target",
    "pessimistic_actor": "policy_loss",
    "value_clip": "value_loss",
}


def with_defaults(settings: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """`defaults | settings`, without the defaults of any part that `settings` replaces."""
    kept = {name: x for name, x in defaults.items() if settings.get(_PARTS.get(name, "")) is None}
    return kept | dict(settings)


def scales_to_fit(scale_rewards: bool | None, **limits: Number | None) -> bool:
    """Whether a preset with a range of values scales the rewards: if no limit was given."""
    given = [name for name, limit in limits.items() if limit is not None]
    if scale_rewards and given:
        raise ValueError(
            f"`{given[0]}` is in the task's units, which scaling would change: give only one of "
            "it and `scale_rewards`."
        )
    return not given if scale_rewards is None else scale_rewards
