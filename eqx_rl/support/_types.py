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

# PyTrees whose structure is up to the user.
Tree: TypeAlias = Any
Obs: TypeAlias = Any
Action: TypeAlias = Any

UNSAVED = {"saved": False}
"""The metadata of a static field that says nothing about behaviour, and that files leave out."""
