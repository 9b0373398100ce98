"""Outside `jit`, a constructor makes its arrays in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.support._eager import full
from eqx_rl.support._tracing import is_eager
from eqx_rl.support._tree import copy

from ..helpers import KEY, Lock


def test_other_sizes_compile_nothing_for_each_layer_or_array(compilations):
    rl.presets.dqn(Lock(), hidden=(5, 7, 9), capacity=111, key=KEY)
    compilations.clear()
    rl.presets.dqn(Lock(), hidden=(11, 13, 17), capacity=4_321, key=KEY)
    # What remains begins the episodes, and marks the buffer's newest steps.
    assert len(compilations) <= 2


def test_under_jit_no_array_becomes_a_constant_of_the_program():
    assert not jax.make_jaxpr(lambda: full((100,), 0, np.float32))().consts


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda f: f, True),
        (jax.vmap, True),
        (jax.jit, False),
        (lambda f: jax.jit(jax.vmap(f)), False),
    ],
)
def test_only_vmap_leaves_operations_eager(transform, expected):
    seen = []
    transform(lambda x: seen.append(is_eager()))(jnp.zeros(2))
    assert seen == [expected]


def test_an_array_and_its_copy_can_each_be_donated():
    first = full((64,), 1, np.float32)
    second = copy(first)
    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    assert double(first).sum() == 128 and first.is_deleted()
    assert double(second).sum() == 128 and second.is_deleted()
