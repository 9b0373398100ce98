"""A preset's own values for the keywords that it passes on."""

from collections.abc import Mapping
from typing import Any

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
    """A preset's `defaults`, overridden by its caller's `settings`.

    The default of a setting is left out if `settings` replaces its part, as `policy_loss=` does
    for `clip`, since the agent would refuse the two together.
    """
    kept = {name: x for name, x in defaults.items() if settings.get(_PARTS.get(name, "")) is None}
    return kept | dict(settings)
