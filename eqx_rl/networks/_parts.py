"""The parts that a user gives a network: trying them out, and sharing them."""

import weakref
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax

from ..core._calls import call
from ..support._tracing import concrete_values
from ..support._tree import describe, first_difference, holds, replace
from ..support._types import Network, T, Tree
from ._encoder import Encoder


@final
class Origins:
    """Which modules a network was given as its parts, so that an agent can tell what two share.

    A PyTree has no identity: `jax.tree.map` rebuilds each module, and under `jit` not even their
    values can be compared. So a network keeps this note in a static field, which does survive. It
    equals any other, so that networks stack and share a compilation whatever they were given.
    """

    def __init__(self, **parts: Tree):
        # Weak, so that it keeps no arrays alive. Python gives a module one such reference.
        self._given: dict[str, weakref.ref | None] = {
            name: weakref.ref(part) for name, part in parts.items() if isinstance(part, eqx.Module)
        }

    def has(self, name: str) -> bool:
        return name in self._given

    def shares(self, name: str, other: "Origins") -> bool:
        """Whether both networks were given the same module as this part."""
        reference = self._given.get(name)
        return reference is not None and reference is other._given.get(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origins)

    def __hash__(self) -> int:
        return 0

    def __deepcopy__(self, memo: object) -> "Origins":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot hold references, but it does keep one module in two places as one."""
        return {"_given": dict.fromkeys(self._given)}

    def __repr__(self) -> str:
        return "..."


def output_size(
    part: Network, name: str, example: Tree, what: str, apply: Callable[..., Tree] = call
) -> int:
    """Tries out a part of the user's, so that one that does not fit is refused at once."""
    try:
        output = eqx.filter_eval_shape(apply, part, example)
    except Exception as error:
        remedy = "Build it for that input, without a batch axis."
        if holds(part, eqx.nn.StateIndex):
            remedy = "Agents pass no `eqx.nn.State`: use `rl.BatchNorm` for batch statistics."
        elif "requires a key" in str(error):
            remedy = "Give its `__call__` a parameter `key=None`, and pass that to its dropout."
        message = f"`{name}` fails on {what}, {describe(example)}. {remedy} It raised {error!r}."
        raise ValueError(message) from error
    shape = getattr(output, "shape", ())
    size = getattr(part, "size", None)
    if len(shape) != 1 or size not in (None, shape[0]):
        raise ValueError(
            f"`{name}` must give one vector, of length `{name}.size` if it has one. Its `size` is "
            f"{size}, and it gave {describe(output)}: flatten the output, or correct `size`."
        )
    return shape[0]


def shared_parts(owner: Network, other: Network, share_encoder: bool | None) -> tuple[str, ...]:
    """Which of "encoder" and "body" two networks share: by default, what both were given."""
    # Only their own fields count: a `Frozen` network forwards attributes, but keeps to its copy.
    ours, theirs = (getattr(x, "__dict__", {}) for x in (owner, other))
    if share_encoder is None:
        return tuple(name for name in ("encoder", "body") if _is_shared(name, ours, theirs))
    if share_encoder and (ours.get("encoder") is None or theirs.get("encoder") is None):
        raise TypeError(
            "`share_encoder=True` needs an attribute `encoder` on both networks: build each with "
            "`encoder=`."
        )
    encoders = ours.get("encoder"), theirs.get("encoder")
    if share_encoder and len({x.size for x in encoders if isinstance(x, Encoder)}) > 1:
        raise ValueError(
            "The two networks see different parts of the observation, as when one is `privileged`, "
            "so they cannot share an encoder: leave `share_encoder` out."
        )
    return ("encoder",) * share_encoder


def _is_shared(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    first = ours.get("_origins", Origins())
    second = theirs.get("_origins", Origins())
    part = ours.get(name)
    twin = theirs.get(name)
    if not isinstance(part, eqx.Module) or twin is None:
        return False
    if part is twin:  # Also where one network is the user's own, or both come from a file.
        was_given = "_origins" in ours and not isinstance(part, Encoder)
        return was_given or first.has(name) or second.has(name)
    if not first.shares(name, second):
        return False
    if first_difference(part, twin) is None and not _differ_in_values(part, twin):
        return True
    raise ValueError(
        f"The two networks were given one `{name}`, but it has since been changed in only one of "
        "them, or in each differently. Change it before you build them, or say what you want with "
        "`share_encoder=True` or `share_encoder=False`."
    )


def _differ_in_values(part: Network, twin: Network) -> bool:
    """As far as the values are known, which under `jit` they are not."""
    arrays = (filter(eqx.is_inexact_array, jax.tree.leaves(x)) for x in (part, twin))
    values = [(concrete_values(a), concrete_values(b)) for a, b in zip(*arrays)]
    return any(a.size == b.size and a.tobytes() != b.tobytes() for a, b in values)


def with_parts(network: T, names: tuple[str, ...], owner: Network) -> T:
    """`network` with the shared parts of `owner`, or without any if that is `None`."""
    if names:
        return replace(network, **{x: getattr(owner, x, None) for x in names})
    return network
