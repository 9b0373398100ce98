"""Names for the kinds of value that recur in signatures."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, SupportsInt, TypeAlias, TypeVar

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

if TYPE_CHECKING:
    from typing import Self as Self
else:  # Runtime type checkers that wrap one method at a time cannot resolve `Self`.
    Self = Any

T = TypeVar("T")

Key: TypeAlias = PRNGKeyArray
"""A key from `jax.random.key` or from `jax.random.PRNGKey`."""

Count: TypeAlias = SupportsInt
"""A whole number in any spelling: `100_000`, `1e5` or `np.int64(100_000)`."""

Counts: TypeAlias = Count | Iterable[Count]
"""Several whole numbers, such as the widths of layers. A lone number stands for one."""

Activation: TypeAlias = Callable[[Array], Array]

Initializer: TypeAlias = Callable[..., Array]
"""`(key, (inputs, outputs), dtype) -> weights`, as from `jax.nn.initializers`."""

ComputeDtype: TypeAlias = type | np.dtype | str | None
"""`jnp.bfloat16` in any spelling, or `None` to compute in the weights' own dtype."""

Number: TypeAlias = ArrayLike
"""A coefficient as given: a Python or NumPy number, or a JAX scalar that may be traced."""

Coefficient: TypeAlias = Float[Array, "*members"]
"""A coefficient as kept: one value for each member of a population."""

Scalar: TypeAlias = Float[Array, ""]
Flag: TypeAlias = Bool[Array, ""]

Leaf: TypeAlias = Any
"""One leaf of a PyTree: an array, or what stands in for it in `eqx.tree_at` or `vmap`'s axes."""

Tree: TypeAlias = Any
"""Any PyTree at all. One that has a meaning takes a name from below, or its own class."""

Node: TypeAlias = Any
"""What a walk over a tree meets: a leaf, or a container or module at which the walk stops."""

# The structure of each of these is up to the user, so a type checker can say no more of them.

Obs: TypeAlias = Any
Action: TypeAlias = Any

Legal: TypeAlias = Any
"""Booleans for the legal values of each discrete part of an action, or `None` if all are."""

Network: TypeAlias = Any
"""A module that is called on one sample. The protocols in `networks/_roles.py` say how."""

Networks: TypeAlias = Any
"""One network, or a tuple of them."""

Gradients: TypeAlias = Any
"""A network's structure, with the gradient of each weight in its place."""

CellState: TypeAlias = Any
"""The arrays that a recurrent cell carries from one step to the next."""

Experience: TypeAlias = Any
"""A `Transition` or, for agents that learn apart, a dict of them."""

Items: TypeAlias = Any
"""What a buffer holds, usually a `Transition`, with or without leading axes."""

UpdateReport: TypeAlias = Any
"""A module or a named tuple that says how an update went."""

UNSAVED = {"saved": False}
"""The metadata of a static field that says nothing about behaviour, and that files leave out."""
