import ast
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float, TypeCheckError

import eqx_rl as rl

from . import type_checks
from .helpers import KEY, ROOT, run_code

LAYERS = [
    {"support"},
    {"backend"},
    {"core"},
    {"buffers", "networks", "losses", "envs"},
    {"planners"},
    {"agents"},
    {"curiosity", "teams", "runs"},
    {"host"},
    {"files"},
    {"training"},
    {"tuning"},
    {"reporting"},
    {"experiments"},
    {"presets"},
    {"cli"},
]
HEIGHT = {folder: height for height, layer in enumerate(LAYERS) for folder in layer}
PUBLIC = {
    name: value
    for module in (rl, rl.presets, rl.toolkit, rl.typing)
    for name, value in vars(module).items()
    if not name.startswith("_")
}


@pytest.mark.parametrize("folder", sorted(p.parent.name for p in ROOT.glob("eqx_rl/*/__init__.py")))
def test_imports_point_down(folder):
    for path in (ROOT / "eqx_rl" / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level > 0 or not node.module.startswith("eqx_rl"), path
                if node.level == 2:
                    module = node.module or node.names[0].name
                    assert HEIGHT[module.split(".")[0]] < HEIGHT[folder], (path, module)


def test_import_starts_no_backend_and_loads_no_heavy_library():
    output = run_code("""
        import sys
        import eqx_rl as rl
        heavy = "brax distrax gymnasium gymnax matplotlib mctx pandas tensorboardX".split()
        heavy += "ale_py jaxmarl jumanji minari mujoco_playground onnx pgx wandb".split()
        heavy += "craftax minigrid navix pettingzoo av click optuna PIL".split()
        print(sorted(sys.modules.keys() & heavy))
        rl.use_cpu_cores(3)
        import jax
        print(len(jax.devices("cpu")))
    """)
    assert output.split() == ["[]", "3"]


@pytest.mark.slow
def test_import_changes_no_setting_of_the_process():
    code = """
        import copyreg, gc, os, signal, sys, threading, warnings
        import equinox, jax, numpy, optax

        def settings():
            handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
            tables = jax.config.values, os.environ, copyreg.dispatch_table
            python = gc.isenabled(), gc.get_threshold(), sys.getswitchinterval()
            lists = warnings.filters, threading.enumerate()
            return [*map(dict, tables), handlers, python, *map(list, lists)]

        before = settings()
        import eqx_rl
        after = settings()
        after[0] = {name: after[0][name] for name in before[0]}  # JAX's modules add options.
        print(before == after)
    """
    assert run_code(code).split() == ["True"]


@pytest.mark.slow
def test_the_default_paths_import_no_distrax_and_no_plotting_until_it_is_used():
    code = """
        import sys, jax, eqx_rl as rl
        env = rl.GymnaxEnv("Pendulum-v1")
        for preset in (rl.presets.sac, rl.presets.ppo):
            jax.eval_shape(lambda key: preset(env, key=key).step(), jax.random.key(0))
        assert not {"distrax", "seaborn", "matplotlib"} & sys.modules.keys()

        import gymnax, matplotlib.pyplot, seaborn
        pong = gymnax.environments.misc.pong
        assert pong.plt.subplots is matplotlib.pyplot.subplots
        assert pong.colors.ListedColormap is matplotlib.colors.ListedColormap
        assert pong.sns.color_palette is seaborn.color_palette and seaborn.__file__
    """
    run_code(code)


def test_every_public_name_has_a_docstring_of_its_own():
    for module in (rl, rl.presets, rl.toolkit):
        for name, x in inspect.getmembers(module, lambda x: not inspect.ismodule(x)):
            assert name.startswith("_") or (x.__doc__ and not x.__doc__.startswith(f"{name}(")), (
                name
            )


def imported_from_the_package(path):
    imports = [x for x in ast.parse(path.read_text()).body if isinstance(x, ast.ImportFrom)]
    return {alias.name for node in imports if node.level for alias in node.names}


def test_a_copy_of_a_preset_needs_public_names_alone():
    presets = inspect.getmembers(rl.presets, inspect.isfunction)
    files = {inspect.getfile(inspect.unwrap(preset)) for _, preset in presets}
    assert len(files) > 5
    for file in files:
        assert imported_from_the_package(Path(file)) <= PUBLIC.keys(), file


def files_of_algorithms():
    agents = [x for x in vars(rl).values() if getattr(x, "__final__", False)]
    agents = [x for x in agents if issubclass(x, rl.AbstractLearningAgent)]
    return sorted({Path(inspect.getfile(x)) for x in agents})


def private_names_of_others(path):
    """The private attributes that a file reads or sets, and that none of its classes defines."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    members = [x for node in nodes if isinstance(node, ast.ClassDef) for x in node.body]
    defined = {x.name for x in members if isinstance(x, ast.FunctionDef)}
    defined |= {x.target.id for x in members if isinstance(x, ast.AnnAssign)}
    used = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
    used |= {x.arg for x in nodes if isinstance(x, ast.keyword) and x.arg}
    return {x for x in used - defined if re.match("_[a-z]", x)} - {"_replace"}  # A named tuple's.


@pytest.mark.parametrize("path", files_of_algorithms(), ids=lambda path: path.stem)
def test_a_copy_of_an_algorithm_needs_public_names_alone(path):
    files = [path]
    if path.stem == "_muzero":
        files.append(path.with_stem("_latent_model"))
    for file in files:
        assert imported_from_the_package(file) - {"LatentModel"} <= PUBLIC.keys()
        assert not private_names_of_others(file)


def test_a_copy_of_ppo_on_public_names_makes_the_same_update():
    module = ast.parse(Path(inspect.getfile(rl.PPO)).read_text())
    module.body = [x for x in module.body if not (isinstance(x, ast.ImportFrom) and x.level)]
    names = PUBLIC | {"__name__": __name__}
    exec(compile(module, "copy", "exec"), names)
    assert names["PPO"] is not rl.PPO
    env = rl.GymnaxEnv("CartPole-v1")

    actor = rl.CategoricalActor(env.observation_space, env.action_space, key=KEY)
    critic = rl.ValueNetwork(env.observation_space, key=KEY)

    def program(algorithm):
        run = rl.OnPolicyRun(algorithm(actor, critic), env, num_envs=2, horizon=4, key=KEY)
        return jax.jit(lambda run: jax.tree.leaves(run.step())).lower(run).as_text()

    assert program(names["PPO"]) == program(rl.PPO)


def test_one_module_reads_bytecode():
    readers = [x for x in ROOT.glob("eqx_rl/*/*.py") if "import dis\n" in x.read_text()]
    assert readers == [ROOT / "eqx_rl" / "support" / "_code.py"]


def test_the_tests_hold_the_library_to_its_annotations():
    @type_checks.checked
    def double(x: Float[Array, " n"], times: int) -> Float[Array, " n"]:
        return jnp.tile(x, times)

    assert double(jnp.ones(2), 1).shape == (2,)
    for x, times in [(jnp.ones(2), 2), (jnp.ones(2, int), 1), (jnp.ones((2, 2)), 1)]:
        with pytest.raises(TypeCheckError):
            double(x, times)
    with pytest.raises(TypeCheckError):
        rl.toolkit.mean_where(np.ones(2), None)
