"""Spreading the members of a population, and the work of each, over devices."""

import dataclasses
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from ..support._tree import is_key, map_arrays, replace, select, to_jax_dtype
from ..support._types import Leaf, Tree
from ._data_axis import data_devices, replicate
from ._memory import tree_bytes
from ._processes import is_single_process, to_host
from ._storage import Deferred, is_storage

_AXES = "members", "data"
LARGE_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a population is sharded over the devices.

    `place` flattens its member axes into one, which it pads with copies of the last member
    until every device has an equal share. A lone member has no such axis. A population spans
    several processes only if their devices divide it; otherwise each process has all of it.

    With `data` above 1, groups of so many devices take the place of devices. Each device of a group
    has all the arrays of the group's members, and does a part of their work.
    """

    shape: tuple[int, ...]
    devices: tuple[Leaf, ...]
    data: int = 1

    @staticmethod
    def of(shape: tuple[int, ...], data: int = 1, *, spare_device: bool = False) -> "Layout":
        """`spare_device` is for a program that waits for callbacks which may compute with JAX."""
        members = math.prod(shape)
        devices = jax.devices()
        if not is_single_process() and members * data % len(devices):
            devices = jax.local_devices()
        if spare_device and devices[0].platform == "cpu" and len(devices) > data:
            # XLA may have only one thread for each device. If all of them waited, a callback that
            # itself computes with JAX would wait for ever.
            devices = devices[:-1]
        share = -(-members // (len(devices) // data))
        return Layout(shape, tuple(devices[: -(-members // share) * data]), data)

    @property
    def groups(self) -> int:
        return len(self.devices) // self.data

    @functools.cached_property
    def members(self) -> int:
        return math.prod(self.shape)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        if self.shape:
            return (self.members + -self.members % self.groups,)
        return ()

    @functools.cached_property
    def keeps_shape(self) -> bool:
        return self.padded_shape == self.shape

    @property
    def share(self) -> int:
        """The number of members on each device."""
        return -(-self.members // self.groups)

    @property
    def sharding(self) -> NamedSharding | None:
        """The sharding of every placed array; `None` on a single device."""
        if len(self.devices) == 1:
            return None
        devices = np.array(self.devices).reshape(self.groups, self.data)
        if self.data > 1:
            names = _AXES
        else:
            devices = devices[:, 0]
            names = _AXES[:1]
        mesh = jax.sharding.Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names))
        return NamedSharding(mesh, PartitionSpec("members") if self.shape else PartitionSpec())

    def map(self, f: Callable[..., Tree], tree: Tree, *shared: Tree) -> Tree:
        """`f(member, *shared)` for each member of a placed `tree`. It returns arrays alone."""
        return self._on_devices(_at_once, f, tree, shared)

    def update(self, f: Callable[..., Tree], tree: Tree, *shared: Tree, block: int) -> Tree:
        """`map` for an `f` that returns a member's new arrays, in place and `block` at a time."""
        if block >= self.share:
            each = _at_once
        else:
            each = functools.partial(_in_blocks, size=block)
        return self._on_devices(each, f, tree, shared)

    def _on_devices(
        self, each: Callable[..., Tree], f: Callable[..., Tree], tree: Tree, shared: Tree
    ) -> Tree:
        if not self.shape and self.data == 1:
            return f(tree, *shared)
        arrays, static = eqx.partition((tree, shared), eqx.is_array)

        def one(*arrays: Tree) -> Tree:
            tree, shared = eqx.combine(arrays, static)
            return f(tree, *shared)

        if self.sharding is None:
            return each(one, *arrays)

        def in_group(*arrays: Tree) -> Tree:
            with data_devices(self.data):
                return replicate(each(one, *arrays) if self.shape else one(*arrays))

        if self.groups == 1:  # Callbacks cannot go in a `shard_map` over a part of a mesh.
            with jax.sharding.use_abstract_mesh(self.sharding.mesh.abstract_mesh):
                return eqx.filter_shard(in_group(*arrays), self.sharding)
        return jax.shard_map(
            in_group,
            mesh=self.sharding.mesh,
            in_specs=(self.sharding.spec, PartitionSpec()),
            out_specs=self.sharding.spec,
            axis_names={"members"},
            check_vma=False,  # With the check, a scan whose carry starts as a constant raises.
        )(*arrays)

    def place(self, tree: Tree, *, consume: bool) -> Tree:
        """Puts `tree` on the devices, in new arrays that are safe to donate.

        With `consume`, each array is reused or deleted as soon as it has moved, so that no more
        than one of them ever exists twice.
        """
        leaves, structure = jax.tree.flatten(tree)
        last_use = {id(leaf): i for i, leaf in enumerate(leaves)}
        return structure.unflatten(
            self._place(leaf, consume and last_use[id(leaf)] == i) if eqx.is_array(leaf) else leaf
            for i, leaf in enumerate(leaves)
        )

    def _place(self, array: Leaf, consume: bool) -> Array:
        if is_key(array):
            data = self._place(jr.key_data(array), consume=False)
            return jr.wrap_key_data(data, impl=jr.key_impl(array))
        shape = (*self.padded_shape, *array.shape[len(self.shape) :])
        sharding = self.sharding
        if not isinstance(array, jax.Array):
            array = jnp.array(to_jax_dtype(array))
            consume = True
        if array.shape == shape and not array.weak_type and _has_sharding(array, sharding):
            return array if consume else _copy(array)
        # Most of a new run is an empty buffer, which need not exist twice even for a moment.
        if is_large_and_blank(array):
            if consume:
                array.delete()
            return jnp.zeros(shape, array.dtype, device=sharding)
        placed = self._move(array, shape, sharding)
        if consume:
            array.delete()
        return placed

    def _move(self, array: Array, shape: tuple[int, ...], sharding: NamedSharding | None) -> Array:
        host = to_host(array)
        if sharding is None:
            return jnp.array(host.reshape(shape)).block_until_ready()
        host = self.pad(host)
        # A CPU device may borrow NumPy's memory, which cannot be donated: hence the copy.
        shards = [
            _copy(jax.device_put(host[index], device)).block_until_ready()
            for device, index in sharding.addressable_devices_indices_map(shape).items()
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def place_shared(self, tree: Tree) -> Tree:
        """Puts all of `tree` on each device, never to be donated. CPU devices share one copy."""
        if self.sharding is None:
            return tree
        whole = NamedSharding(self.sharding.mesh, PartitionSpec())

        def place(array: Array) -> Array:
            host = to_host(array)
            copies = [jax.device_put(host, device) for device in whole.addressable_devices]
            return jax.make_array_from_single_device_arrays(host.shape, whole, copies)

        return jax.tree.map(place, tree)

    def restore(self, tree: Tree, *, consume: bool) -> Tree:
        """Undoes `place`. The result may share its arrays with `tree`."""
        if self.keeps_shape:
            return tree

        def restore(array: Leaf) -> Array:
            if is_key(array):
                return jr.wrap_key_data(restore(jr.key_data(array)), impl=jr.key_impl(array))
            restored = jnp.array(self.to_host(array)).block_until_ready()
            if consume:
                array.delete()
            return restored

        return map_arrays(restore, tree)

    def restore_on_demand(self, tree: Tree) -> Tree:
        """`restore`, except that a buffer's large arrays are copied only if they are read."""
        restore = functools.partial(self.restore, consume=False)
        if self.keeps_shape or not is_single_process():  # Reading in one process alone would hang.
            return restore(tree)

        # Small arrays move in one call, since a call costs more than their bytes do.
        arrays = [x for x in jax.tree.leaves(tree) if eqx.is_array(x) and not is_key(x)]
        small = {id(x): self.to_host(x) for x in arrays if x.nbytes < LARGE_BYTES}
        moved = jax.block_until_ready(copy_arrays(list(small.values())))
        ready = dict(zip(small, moved))

        def take(node: Leaf) -> Leaf:
            return map_arrays(lambda x: ready[id(x)] if id(x) in ready else restore(x), node)

        def defer(field: Leaf) -> Leaf:
            if tree_bytes(field) < LARGE_BYTES:
                return take(field)
            return Deferred(restore, jax.tree.map(lambda x: x, field))

        def visit(node: Leaf) -> Leaf:
            if not is_storage(node):
                return take(node)
            return replace(node, **{name: defer(x) for name, x in vars(node).items()})

        return jax.tree.map(visit, tree, is_leaf=is_storage)

    def to_host(self, array: Leaf) -> np.ndarray:
        """One placed array in NumPy, with the population's own member axes."""
        host = to_host(array)
        if self.shape:
            return host[: self.members].reshape(self.shape + host.shape[1:])
        return host

    def pad(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `to_host`."""
        if self.keeps_shape:
            return array
        rows = np.minimum(np.arange(self.padded_shape[0]), self.members - 1)
        return array.reshape(self.members, *array.shape[len(self.shape) :])[rows]


@jax.jit
def copy_arrays(arrays: Tree) -> Tree:
    return jax.tree.map(jnp.copy, arrays)


def _copy(array: Array) -> Array:
    """Unlike `jnp.copy`, it compiles nothing."""
    if array.is_fully_addressable:
        return jax.device_put(array, may_alias=False)
    return jnp.copy(array)


def _at_once(f: Callable[..., Tree], own: Tree, shared: Tree) -> Tree:
    return jax.vmap(f, in_axes=(0, None))(own, shared)


def _in_blocks(f: Callable[..., Tree], own: Tree, shared: Tree, *, size: int) -> Tree:
    """Maps `f` over `size` members at a time, and writes each block back in place."""
    members = len(jax.tree.leaves(own)[0])

    def update(i: Array, own: Tree) -> Tree:
        start = jnp.minimum(i * size, members - size)
        old = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), own)
        last = jax.tree.map(lambda x: x[-1], old)
        if size == 1:
            new = jax.tree.map(lambda x: x[None], f(last, shared))
        elif members % size == 0:
            new = _at_once(f, old, shared)
        else:
            # A short last block overlaps members that are done. Their later step counts would
            # change the block's shared control flow, so copies of its last member replace them.
            is_pending = start + jnp.arange(size) >= i * size
            pending = jax.vmap(select, (0, 0, None))(is_pending, old, last)
            new = jax.vmap(select)(is_pending, _at_once(f, pending, shared), old)
        return jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, start, 0), own, new
        )

    return jax.lax.fori_loop(0, -(-members // size), update, own)


def _has_sharding(array: Array, sharding: NamedSharding | None) -> bool:
    if sharding is None:
        return not array.committed
    return array.sharding == sharding


def is_large_and_blank(array: Array | np.ndarray) -> bool:
    """Blank means that every bit is 0. On a CPU NumPy takes a view, so this allocates nothing."""
    if array.nbytes < LARGE_BYTES:
        return False
    if isinstance(array, np.ndarray) or [x.platform for x in array.devices()] == ["cpu"]:
        return not np.ascontiguousarray(array).reshape(-1).view(np.uint8).any()
    return not jnp.any((array != 0) | jnp.signbit(array))
