import collections
import dataclasses
import functools
import json
import os
import pickle
import zlib

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy

import eqx_rl as rl
from eqx_rl.backend._layout import Layout
from eqx_rl.files import _stored

from ..helpers import KEY, Count, assert_same, dqn_run, keys

Pair = collections.namedtuple("Pair", ["left", "right"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def again(path, tree, like=None):
    rl.save(path, tree)
    return rl.load(path, eqx.filter_eval_shape(lambda: tree) if like is None else like)


def test_a_run_comes_back_from_its_shapes_alone(path):
    run = dqn_run(KEY)
    loaded = again(path, run, eqx.filter_eval_shape(dqn_run, jr.key(1)))
    assert_same(loaded, run)
    assert jax.tree.structure(loaded) == jax.tree.structure(run)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))


def test_the_state_of_adam_survives(path):
    learner = rl.Learner(jnp.zeros(()), learning_rate=0.1).apply(jnp.ones(()))
    loaded = again(path, learner, rl.Learner(jnp.zeros(()), learning_rate=0.5))
    assert loaded.apply(-jnp.ones(())).model == pytest.approx(-0.094737, abs=2e-6)


def test_every_kind_of_leaf_keeps_its_bits(path):
    grid = np.arange(6).reshape(2, 3)
    tree = {
        "keys": [jr.key(1), keys(3), jr.key(2, impl="rbg"), jr.PRNGKey(3)],
        "small": [jnp.array([1.5, -0.0], jnp.bfloat16), jnp.array([True]), jnp.int8(-3)],
        "odd": [jnp.zeros((0, 3)), jnp.array([jnp.nan, 1j]), None, ()],
        "numpy": [grid.T, grid[:, ::2], np.array(0.1), np.array([1, 2], jnp.bfloat16)],
        "names": {"a.b": jnp.ones(1), "a": {"b": jnp.ones(2)}, "__metadata__": jnp.ones(3), "é": 1},
        "numbered": {0: Pair(jnp.ones(4), 7)},
    }
    loaded = again(path, tree, tree)
    assert_same(loaded, tree)
    assert [type(x) for x in jax.tree.leaves(loaded)] == [type(x) for x in jax.tree.leaves(tree)]
    assert [x.dtype for x in loaded["keys"]] == [x.dtype for x in tree["keys"]]
    assert np.signbit(np.asarray(loaded["small"][0], float)).tolist() == [False, True]
    assert again(path, jnp.arange(3)).tolist() == [0, 1, 2]
    swapped = np.array([1, 2], ">i4")
    assert again(path, swapped, swapped).tolist() == [1, 2]
    assert isinstance(again(path, rl.Box(0, 1, (2,))).low, np.ndarray)


def test_python_numbers_are_stored_and_functions_come_from_like(path):
    tree = {"step": 2**70, "best": -np.inf, "note": "x", "done": True, "f": jax.nn.relu}
    like = {"step": 0, "best": 0.0, "note": "", "done": False, "f": jax.nn.relu}
    assert again(path, tree, like) == tree
    with pytest.raises(ValueError, match="`step` is a Python int in the file, but a Python float"):
        rl.load(path, like | {"step": 0.0})


def test_other_programs_can_read_it_by_the_documented_format(path):
    weights = jnp.arange(2**18 + 1.0)
    rl.save(path, {"learner": rl.Learner(weights), "key": KEY})
    arrays = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(arrays["learner.model"], weights)
    assert arrays["key"].tolist() == [0, 0] and arrays["learner.state.0.count"] == 0
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    data = np.asarray(weights).tobytes()
    expected = f"{zlib.crc32(data[: 2**20]):08x}{zlib.crc32(data[2**20 :]):08x}"
    assert json.loads(metadata["crc32"])["learner.model"] == expected
    assert (metadata["format"], metadata["version"]) == ("eqx_rl", "3")
    assert json.loads(metadata["tree"])["static"]["learner.optimizer"] == "adam"
    safetensors.numpy.save_file(arrays, path, metadata)
    assert_same(
        rl.load(path, {"learner": rl.Learner(weights), "key": KEY})["learner"].model, weights
    )


def test_one_member_comes_out_of_a_population(path):
    size = 100_003  # Members then straddle the blocks that have checksums.
    population = {"x": jnp.arange(6.0 * size).reshape(2, 3, size), "key": keys(6).reshape(2, 3)}
    rl.save(path, population)
    for i in [1, (0, 0), (1, -1), (np.int64(0), jnp.array(2))]:
        expected = rl.member(population, i)
        assert_same(rl.load(path, expected, member=i), expected)
    with pytest.raises(IndexError, match=r"no member \(0, 3\) in a population of shape \(2, 3\)"):
        rl.load(path, expected, member=(0, 3))
    with pytest.raises(ValueError, match="does not hold a population with 3 leading axes"):
        rl.load(path, expected, member=(0, 0, 0))
    with pytest.raises(ValueError, match="pass `member=`"):
        rl.load(path, expected)


def test_spread_arrays_are_saved_whole_and_loaded_as_like_is_spread(path):
    tree = {"x": jnp.arange(4.0 * 100_003).reshape(4, -1), "key": keys(4)}
    spread = Layout.of((4,)).place(tree, consume=False)
    assert_same(again(path, spread, tree), tree)
    loaded = rl.load(path, spread)
    assert_same(loaded, tree)
    assert all(loaded[name].sharding == spread[name].sharding for name in tree)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
    array = jnp.arange(3.0 * mesh.size).reshape(3, -1)
    for axes in [(), (None, "all")]:
        other = jax.device_put(array, jax.NamedSharding(mesh, jax.P(*axes)))
        assert_same(loaded := again(path, other, other), array)
        assert loaded.sharding == other.sharding


@pytest.mark.parametrize("piece", [2**30, 2**18])
def test_loaded_arrays_can_be_updated_in_place_however_many_their_pieces(path, monkeypatch, piece):
    monkeypatch.setattr(_stored, "_PIECE", piece)
    array = jnp.arange(6.0 * 100_003).reshape(2, 3, -1)
    assert_same(loaded := again(path, array), array)
    assert_same(rl.load(path, array[1], member=1), array[1])
    assert_same(rl.load(path, Layout.of((2,)).place(array, consume=False)), array)
    address = loaded.unsafe_buffer_pointer()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(loaded).unsafe_buffer_pointer() == address


def agent(*, hidden=(8,), space=None, kind=rl.DQN, **settings):
    space = {"a": rl.Box(0, 1, (2,))} if space is None else space
    return kind(rl.QNetwork(space, rl.Discrete(2), hidden=hidden, key=KEY), **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": (9,)}, r"`learner.model.mlp.layers.0.weight` is float32\[.*8.*\] in the file"),
        ({"hidden": (8, 8)}, r"`learner.model.mlp.layers.1"),
        ({"n_steps": (1, 3)}, r"`n_steps` is \(6\) in the file, but \(1, 3\) in `like`"),
        ({"double": False}, "`td_target.double` is True in the file, but False"),
        ({"optimizer": optax.adabelief}, "`learner.optimizer` is adam in the file, but adabelief"),
        ({"max_grad_norm": 1}, r"`learner.max_grad_norm` is None in the file, but float32\[\]"),
        ({"epsilon": 0.1}, r"`exploration.epsilon` is LinearSchedule in the file, but float32\[\]"),
        ({"space": {"b": rl.Box(0, 1, (2,))}}, r"structure` is \{'a': 0\} in the file, but \{'b'"),
    ],
)
def test_a_like_that_differs_is_refused_by_leaf(path, change, message):
    rl.save(path, agent())
    with pytest.raises(ValueError, match=message):
        rl.load(path, eqx.filter_eval_shape(lambda: agent(**change)))


def mlp(activation):
    return rl.MLP(1, 1, hidden=(), activation=activation, key=KEY)


def scaled(by):
    return lambda x: by * x


def wrapped(f):
    return lambda x: f(x)


class Other(Count):
    pass


def test_classes_functions_and_extra_leaves_count_as_differences(path):
    leaky = functools.partial(functools.partial, jax.nn.leaky_relu)
    for saved, like in [
        (Count(), Other()),
        (mlp(jax.nn.relu), mlp(jax.nn.tanh)),
        (mlp(lambda x: jnp.sin(x)), mlp(lambda x: jnp.cos(x))),
        (mlp(lambda x: 2 * x), mlp(lambda x: 3 * x)),
        (mlp(scaled(2)), mlp(scaled(3))),
        (mlp(wrapped(jnp.sin)), mlp(wrapped(jnp.cos))),
        (mlp(leaky(negative_slope=0.1)), mlp(leaky(negative_slope=0.2))),
        (eqx.nn.MLP(1, 1, 1, 1, key=KEY), eqx.nn.MLP(1, 1, 1, 1, jnp.tanh, key=KEY)),
        (jax.tree_util.Partial(jnp.add, KEY), jax.tree_util.Partial(jnp.multiply, KEY)),
        ([KEY, KEY], [KEY]),
        ([KEY], [KEY, KEY]),
        (KEY, jr.PRNGKey(0)),
        (jnp.zeros(1), jnp.zeros(1, jnp.int32)),
    ]:
        assert_same(again(path, saved, saved), saved)
        with pytest.raises(ValueError, match="`like` does not match"):
            rl.load(path, like)
    assert again(path, mlp(scaled(2)), mlp(scaled(2))).activation(1) == 2


def test_names_survive_a_refactoring(path):
    class Before(eqx.Module):
        _total: jax.Array
        _count: jax.Array
        _low: jax.Array
        inner: dict
        size: int = eqx.field(static=True)
        _dropped: int = eqx.field(static=True, default=0)

    class Part(eqx.Module):
        low: jax.Array

    class After(eqx.Module):
        __saved_as__ = "Before"
        count: jax.Array
        _sum: jax.Array = eqx.field(metadata={"saved_as": "total"})
        _part: Part = eqx.field(metadata={"saved_as": ""})
        _hoisted: jax.Array = eqx.field(metadata={"saved_as": "inner.x"})
        _width: int = eqx.field(static=True, metadata={"saved_as": "size"})
        added: int = eqx.field(static=True, default=0)

    one, two, three, four = jnp.arange(1, 5)
    rl.save(path, Before(one, two, three, {"x": four}, 5))
    loaded = rl.load(path, After(one, one, Part(one), one, 5))
    assert [loaded._sum, loaded.count, loaded._part.low, loaded._hoisted] == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="`size` is 5 in the file, but 6"):
        rl.load(path, After(one, one, Part(one), one, 6))


def test_a_private_field_and_its_public_namesake_stay_apart(path):
    class Both(eqx.Module):
        x: jax.Array
        _x: jax.Array

    both = Both(jnp.array(1), jnp.array(2))
    assert_same(again(path, both), both)


SMALL = {"first": jnp.arange(3.0), "second": jnp.arange(4, dtype=jnp.uint8), "count": 3}


def test_a_file_cut_anywhere_is_refused(path):
    rl.save(path, SMALL)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        lacking = "from `second`" if size >= len(whole) - 4 else "(header|from `first`)"
        with pytest.raises(ValueError, match=f"is cut short.*{lacking}"):
            rl.load(path, SMALL)


def test_a_flipped_bit_anywhere_is_refused(path):
    rl.save(path, SMALL)
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :])
        cause = "`second` fails its checksum" if i >= len(whole) - 4 else path.name
        with pytest.raises(ValueError, match=cause):
            rl.load(path, SMALL)
    path.write_bytes(whole + b"\0")
    with pytest.raises(ValueError, match="is corrupted"):
        rl.load(path, SMALL)


def test_foreign_and_newer_files_are_refused(path):
    rl.save(path, SMALL)
    for content, message in [
        (path.read_bytes().replace(b'"version":"3"', b'"version":"4"'), "version 4.*Upgrade"),
        (pickle.dumps([1, 2, 3]), "not a safetensors file"),
        (safetensors.numpy.save({"first": np.ones(3)}), "that `rl.save` did not write"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            rl.load(path, SMALL)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    rl.save(path, SMALL)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        rl.save(path, jnp.ones(5))
    assert_same(rl.load(path, SMALL), SMALL)
    assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_is_refused_before_writing(path, without_type_checks):
    gone = jnp.ones(2)
    gone.delete()
    plain = dataclasses.make_dataclass("Plain", ["x"])(np.ones(1))
    for call, message in [
        (lambda: rl.save(SMALL, path), "`path` must be a path, and comes first"),
        (lambda: rl.save(path.parent, SMALL), "is a folder"),
        (lambda: rl.load(path.parent, SMALL), r"latest\(\)"),
        (lambda: rl.save(path, {"x": gone}), "`x` has been donated"),
        (lambda: rl.save(path, eqx.filter_eval_shape(lambda: SMALL)), "`first` is only a shape"),
        (lambda: jax.jit(lambda x: rl.save(path, [x]))(1.0), "`0` is traced"),
        (lambda: rl.save(path, {"x": np.array(["text"])}), "`x` has dtype"),
        (lambda: rl.save(path, {"x": plain}), "`x` is a Plain, which holds arrays"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            call()
    assert not list(path.parent.iterdir())


class Holder:
    def __init__(self, content):
        self.content = content


class Slotted:
    __slots__ = ("content",)
    __init__ = Holder.__init__


@pytest.mark.parametrize(
    "hide",
    [Holder, Slotted, lambda x: Holder({"a": [Holder(x)]}), lambda x: collections.deque([x])],
)
@pytest.mark.parametrize("array", [np.ones(2), jnp.ones(2)])
def test_arrays_inside_any_plain_object_are_not_dropped(path, hide, array):
    with pytest.raises(TypeError, match="holds arrays but is no PyTree"):
        rl.save(path, {"x": hide(array)})
    assert again(path, {"x": hide(1), "y": array}, {"x": hide(1), "y": array})["y"].sum() == 2


def with_header(path, change):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = change(json.loads(content[8:end])).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


def with_tree(change):
    def edit(header):
        tree = change(header["__metadata__"]["tree"])
        header["__metadata__"] |= {"tree": tree, "tree_crc32": f"{zlib.crc32(tree.encode()):08x}"}
        return json.dumps(header)

    return edit


DEEP = '{"a":' * 100_000 + "1" + "}" * 100_000


@pytest.mark.parametrize(
    "change",
    [
        lambda header: DEEP,
        with_tree(lambda tree: DEEP),
        with_tree(lambda tree: tree.replace("[7]", f"[{10**14}]")),
        with_tree(lambda tree: '{"static": 1, "arrays": [], "values": {}}'),
    ],
)
def test_a_header_that_is_too_deep_or_claims_too_much_is_refused(path, change):
    rl.save(path, jnp.ones(7))
    with_header(path, change)
    with pytest.raises(ValueError, match="is corrupted"):
        rl.load(path, jax.ShapeDtypeStruct((10**14,), jnp.float32))


def test_a_space_of_bytes_in_a_field_loads_from_shapes(path):
    class Screen(eqx.Module):
        space: rl.Box

    def make(screen):
        return rl.QNetwork(screen.space, rl.Discrete(2), hidden=(), key=KEY)

    screen = Screen(rl.Box(0, 200, (3,), np.uint8))
    network, obs = make(screen), np.array([1, 99, 200], np.uint8)
    assert_same(again(path, network, eqx.filter_eval_shape(make, screen))(obs), network(obs))
