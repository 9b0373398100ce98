"""The circular storage that every buffer uses."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int32, Integer, UInt32

from ..backend._memory import check_fits, tree_bytes
from ..backend._processes import to_host
from ..backend._storage import AbstractStorage
from ..core._data import Transition
from ..core._info import with_info_only
from ..support._arguments import as_constant, as_count, as_optional_count
from ..support._eager import full
from ..support._tracing import is_traced, known_members
from ..support._tree import as_arrays, conform, replace
from ..support._types import Count, Items, Node, Number, Tree
from ._frames import Frames, Images, map_images, with_frames, write_images
from ._rows import Packed, columns_of, is_memory, packed, packed_like, unpacked

_MAX_CAPACITY = 2**30  # The sum of two slot numbers must fit an int32.
_MOST_BYTES_AT_ONCE = 2**22


@final
class Ids(eqx.Module):
    """Identifies stored items by slot and by `lap`: how often the ring had wrapped at the write."""

    slot: Integer[Array, "*batch"]
    lap: Integer[Array, "*batch"]


@final
class Ring(AbstractStorage):
    """A ring buffer of `capacity` slots, in which new items overwrite the oldest.

    A step of all environments fills `width` consecutive slots, so the item that follows another in
    its environment is `width` slots further on. `capacity` need not be a multiple of `width`.
    No count here grows without bound except `laps`, which is only ever compared for equality.

    The small arrays of an item are `Packed` into one row, unless there are too few of them.
    With `frames`, which has an entry for each leaf of the observation, `items` holds the numbers
    of an image's frames in its place. If an item has a `StoredMemory`, only the slots of every
    `stride`-th step are starts: windows begin there, and the memory's arrays have a row for each.
    """

    _items: Packed | Items
    cursor: Int32[Array, "*members"]
    size: Int32[Array, "*members"]
    laps: UInt32[Array, "*members"]
    num_mended: Int32[Array, "*members"]  # The recorded steps that are not stored as they came.
    capacity: int = eqx.field(static=True)
    num_envs: int | None = eqx.field(static=True)
    frames: Images | None = None

    def __init__(
        self,
        example: Items,
        capacity: Count,
        num_envs: Count | None,
        frame_axis: Count | None,
        spare_frames: Number | None,
        overhead: int = 0,
    ):
        """`overhead` is the buffer's extra bytes per slot, which the memory check includes."""
        self.capacity = as_count(capacity, "capacity")
        self.num_envs = as_optional_count(num_envs, "num_envs")
        example = _as_example(example)
        if not self.width <= self.capacity <= _MAX_CAPACITY:
            raise ValueError(
                f"`capacity` counts items over all environments, and must be between {self.width} "
                f"(one step of each) and 2**30, got {self.capacity}."
            )
        spare = None
        if spare_frames is not None:
            spare = as_constant(spare_frames, "spare_frames", 0.0, 100.0)
            if frame_axis is None:
                raise ValueError("`spare_frames` is for stacked frames: give `frame_axis` too.")

        def rows(count: int) -> Callable[[Array], Array]:
            return lambda x: full((count, *x.shape), 0, x.dtype)

        def allocate() -> Items:
            stored = example
            frames = None
            if frame_axis is not None:
                stored, frames = with_frames(example, frame_axis, self.capacity, self.width, spare)
            starts = _count_starts(self.capacity, self.width, stride_of(stored))
            one = jax.eval_shape(functools.partial(packed, leading=0), stored)
            return _map_items(rows(self.capacity), rows(starts), one), frames

        members = known_members()
        check_fits(
            members * (tree_bytes(jax.eval_shape(allocate)) + self.capacity * overhead),
            f"{members:,} buffer{'s' * (members > 1)} of {self.capacity:,} items",
            "lower `capacity`, store smaller dtypes, or train fewer members at once",
        )
        self._items, self.frames = allocate()
        self.cursor = jnp.zeros((), jnp.int32)
        self.size = jnp.zeros((), jnp.int32)
        self.laps = jnp.zeros((), jnp.uint32)
        self.num_mended = jnp.zeros((), jnp.int32)

    @property
    def items(self) -> Items:
        """An array of all slots for each leaf of an item. Outside `jit`, small ones are copies."""
        return unpacked(self._items)

    def items_on_host(self) -> Items:
        return unpacked(jax.tree.map(to_host, self._items))

    def with_items(self, items: Items) -> "Ring":
        return replace(self, _items=packed(items, self.cursor.ndim + 1))

    def with_newest_truncated(self, where: ArrayLike) -> "Ring":
        """Sets the flag `truncated` of each environment's newest transition, if `where` holds."""
        if not is_traced(self.size) and not to_host(self.size):
            return self
        stored = self._items
        if isinstance(stored, Packed):
            needed = stored.rows, stored.columns.truncated
        else:
            needed = (stored.truncated,)
        # Outside `jit`, whatever went through the call would come back as a copy.
        changing, rest = eqx.partition(stored, lambda x: any(x is y for y in needed))
        changed = _truncate_newest(changing, self.cursor, self.size, where, self.width)
        return replace(self, _items=eqx.combine(changed, rest))

    @property
    def width(self) -> int:
        return self.num_envs or 1

    @property
    def stride(self) -> int:
        return stride_of(self._items)

    @property
    def num_starts(self) -> Array:
        return _count_starts(self.size, self.width, self.stride)

    def start_slots(self, starts: Array) -> Array:
        """The slots of the starts with these numbers."""
        if self.stride == 1:
            return starts
        return starts // self.width * (self.width * self.stride) + starts % self.width

    def is_start(self, slots: Array) -> Array:
        return slots // self.width % self.stride == 0

    def _start_numbers(self, slots: Array) -> Array:
        """For each slot, the number of its environment's latest start up to there."""
        return slots // (self.width * self.stride) * self.width + slots % self.width

    @property
    def newest_start(self) -> Array:
        return self.start_slots(self._start_numbers((self.cursor - 1) % self.capacity))

    @property
    def example(self) -> Items:
        """The shapes and dtypes of one item."""
        axes = self.cursor.ndim + 1
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), self._items)
        return map_images(lambda frames, _: frames.example, self.frames, unpacked(one))

    @property
    def info_names(self) -> list[str]:
        """The entries of a step's `info` that it stores."""
        example = self.example
        if not isinstance(example, Transition) or example.info is None:
            return []
        return list(example.info)

    def checked(
        self, items: Items, name: str, leading: tuple[int, ...], xp: ModuleType = jnp
    ) -> Items:
        """`items` as they are stored: with only the entries of `info` that the example had."""
        items = with_info_only(items, self.info_names)
        return conform(items, self.example, name, leading, exact=True, xp=xp)

    def flatten(self, items: Items, steps: tuple[int, ...], name: str) -> Items:
        """Validates items with the leading axes `steps` and `num_envs`, and merges those axes."""
        self.check_single()
        if self.num_envs is None:
            leading = steps
        else:
            leading = (*steps, self.num_envs)
        items = self.checked(items, name, leading)
        count = self.width * (steps[0] if steps else 1)
        return jax.tree.map(lambda x: x.reshape(count, *x.shape[len(leading) :]), items)

    def write(self, items: Items) -> tuple["Ring", Int32[Array, " written"]]:
        """Stores flattened items. Returns the new ring, and the distinct slots that it wrote."""
        count = len(jax.tree.leaves(items)[0])
        if self.frames is None:
            frames = None
        else:
            frames, items = write_images(self.frames, items)
        # A write longer than the capacity keeps only its newest items, because a scatter to
        # repeated slots is not deterministic.
        skipped = max(count - self.capacity, 0)
        offsets = jnp.arange(count - skipped, dtype=jnp.int32)
        slots = self._wrap(self._wrap(self.cursor + skipped % self.capacity) + offsets)
        newest = jax.tree.map(lambda x: x[skipped:], items)
        if count > self.width and len(slots) * self._row_bytes > _MOST_BYTES_AT_ONCE:
            # A row can be larger than its item, and a block must not be longer than the write.
            item_bytes = max(self._row_bytes, tree_bytes(self.example))
            block = max(_MOST_BYTES_AT_ONCE // item_bytes, 1)
            stored = self._stored_by_blocks(slots, newest, block)
        else:
            is_aligned = count == self.width and self.capacity % count == 0
            stored = self._stored_in(self._items, slots, newest, is_aligned)
        end = self.cursor + count % self.capacity
        ring = replace(
            self,
            _items=stored,
            frames=frames,
            cursor=self._wrap(end),
            size=self.size + jnp.minimum(count - skipped, self.capacity - self.size),
            laps=self.laps + count // self.capacity + (end >= self.capacity).astype(jnp.uint32),
        )
        return ring, slots

    @property
    def _row_bytes(self) -> int:
        if isinstance(self._items, Packed):
            return tree_bytes(self._items.rows) // self.capacity
        return 0

    def _stored_in(self, stored: Tree, slots: Array, items: Items, is_aligned: bool) -> Tree:
        """`stored` with `items` in `slots`. Aligned ones begin at the cursor, and cannot wrap."""

        def store(column: Array, new: Array) -> Array:
            if is_aligned:
                return jax.lax.dynamic_update_slice_in_dim(column, new, self.cursor, 0)
            return column.at[slots].set(new, unique_indices=True, mode="promise_in_bounds")

        def store_starts(column: Array, new: Array) -> Array:
            rows = jnp.where(self.is_start(slots), self._start_numbers(slots), len(column))
            return column.at[rows].set(new, mode="drop")

        return _map_items(store, store_starts, stored, _stored_as(stored, items))

    @eqx.filter_jit  # Outside `jit`, a loop would be compiled at each call.
    def _stored_by_blocks(self, slots: Array, items: Items, block: int) -> Tree:
        """Packing all items at once would hold them twice. The last block overlaps another."""

        def store_block(i: Array, stored: Tree) -> Tree:
            def cut(x: Array) -> Array:
                return jax.lax.dynamic_slice_in_dim(x, i * block, block)

            return self._stored_in(stored, cut(slots), jax.tree.map(cut, items), False)

        return jax.lax.fori_loop(0, -(-len(slots) // block), store_block, self._items)

    def read(self, slots: Int32[Array, " batch"], window: int | None) -> tuple[Items, Array]:
        """Returns the items in `slots`, or the windows that start there, and a validity mask.

        Past the newest step a window repeats that step, so masked entries are real data too.
        """
        mask = jnp.ones(slots.shape, bool)
        starts = self._start_numbers(slots)
        if window is not None:
            later_steps = self.ages(slots) // self.width
            steps = jnp.arange(window, dtype=jnp.int32)[None, :]
            mask = steps <= later_steps[:, None]
            steps = jnp.minimum(steps, later_steps[:, None])
            slots = self._wrap(slots[:, None] + steps * self.width)

        def read(x: Array) -> Array:
            return x.at[slots].get(mode="promise_in_bounds")

        def read_starts(x: Array) -> Array:
            first = x.at[starts].get(mode="promise_in_bounds")
            if window is None:
                return first
            return jnp.repeat(first[:, None], window, 1)

        items = unpacked(_map_items(read, read_starts, self._items))
        return map_images(Frames.read, self.frames, items), mask & (self.size > 0)

    def is_whole(self, slots: Int32[Array, " batch"]) -> Bool[Array, " batch"]:
        """Whether the items in `slots` still have all their frames. If so, later ones do too."""
        pairs = zip(self.frames or (), jax.tree.leaves(columns_of(self._items).obs))
        return jnp.stack([frames.holds(x[slots]) for frames, x in pairs if frames]).all(0)

    def ages(self, slots: Int32[Array, " count"]) -> Int32[Array, " count"]:
        """For each slot, how many items have been stored since its own."""
        return self._wrap(self.cursor + (self.capacity - 1 - slots))

    def ids(self, slots: Integer[Array, " batch"]) -> Ids:
        """The ids of the items that are now in `slots`."""
        return Ids(slots, self.laps - (slots >= self.cursor).astype(jnp.uint32))

    def still_stored(self, ids: Ids) -> Bool[Array, " batch"]:
        """Whether each item has not been overwritten yet."""
        return (ids.slot >= 0) & (ids.slot < self.size) & (ids.lap == self.ids(ids.slot).lap)

    def check_single(self) -> None:
        if self.cursor.ndim:
            raise ValueError(
                f"This is a population of buffers, of shape {self.cursor.shape}. Map the call with "
                "`eqx.filter_vmap`, or pick one with `rl.member`."
            )

    def _wrap(self, slots: Array) -> Array:
        """`slots % capacity` for values below twice the capacity, without a division."""
        return jnp.where(slots >= self.capacity, slots - self.capacity, slots)


def _stored_as(stored: Packed | Items, items: Items) -> Packed | Items:
    return packed_like(stored.columns, items) if isinstance(stored, Packed) else items


@functools.partial(jax.jit, static_argnames="width")
def _truncate_newest(
    stored: Tree, cursor: Array, size: Array, where: ArrayLike, width: int
) -> Tree:
    """Building a run calls this, and its operations would otherwise compile one by one."""
    newest = (cursor - 1 - jnp.arange(width)) % len(jax.tree.leaves(stored)[0])
    steps = unpacked(jax.tree.map(lambda x: x[newest], stored))
    flags = jnp.maximum(steps.truncated, (size > 0) & where)
    changed = _stored_as(stored, replace(steps, truncated=flags))
    return jax.tree.map(lambda x, new: x.at[newest].set(new), stored, changed)


def stride_of(items: Items) -> int:
    return next((x.stride for x in jax.tree.leaves(items, is_memory) if is_memory(x)), 1)


def _count_starts(slots: Tree, width: int, stride: int) -> Tree:
    """How many of the first `slots` slots are starts."""
    if stride == 1:
        return slots
    strides, rest = divmod(slots, width * stride)
    beyond = (rest > width) * (rest - width)  # Plain arithmetic, for numbers and arrays alike.
    return strides * width + rest - beyond


def _map_items(f: Callable[..., Tree], for_memory: Callable[..., Tree], *items: Items) -> Items:
    def visit(*nodes: Node) -> Node:
        if is_memory(nodes[0]):
            return jax.tree.map(for_memory, *nodes)
        return f(*nodes)

    return jax.tree.map(visit, *items, is_leaf=is_memory)


def _as_example(example: Items) -> Items:
    try:
        example = as_arrays(example)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "`example` must be one item, a PyTree of arrays such as `rl.example_transition(env)`."
        ) from error
    if not jax.tree.leaves(example):
        raise ValueError(f"`example` must hold at least one array, got {example!r}.")
    return example
