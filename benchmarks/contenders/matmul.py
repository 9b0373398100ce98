"""The limit of a workload: its FLOPs, done as float32 products of the best size on every device."""

import jax
import jax.numpy as jnp
import jax.random as jr
from common.loops import iterate, repeating
from common.serving import serve
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def setup(flops):
    size, length = (256, 64) if jax.default_backend() == "cpu" else (8_192, 4)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(AxisType.Auto,))
    x = jr.normal(jr.key(0), (mesh.size * size, size))
    # A reflection keeps the numbers of one size however often it is applied.
    reflection = jnp.eye(size) - 2 * jnp.outer(x[0], x[0]) / (x[0] @ x[0])

    @jax.jit
    def advance(x, w):  # With two products, a step's result lands in place without a copy.
        return iterate(lambda x: x @ w @ w, x, length)

    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
    w = jax.device_put(reflection, NamedSharding(mesh, PartitionSpec()))
    return repeating(lambda x: advance(x, w), x, 2 * length * 2 * x.size * size / flops)


serve(setup)
