import functools
import gc
import os
import signal
from pathlib import Path

import hypothesis
import jax
import jaxlib._jax
import jaxlib.version
import jaxtyping
import pytest
from jax._src.interpreters import mlir
from jax.experimental.compilation_cache import compilation_cache

from . import type_checks

type_checks.install("eqx_rl")

import eqx_rl as rl  # noqa: E402
from eqx_rl.backend._kernels import tracing_for  # noqa: E402

# Most of the suite's time goes to compiling programs that then run for a moment.
_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if jaxlib.version.__version_info__ < (0, 11):  # This halves it, but later versions refuse the flag.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
    jaxlib._jax.set_tracebacks_enabled(False)  # JAX would copy the stack at every operation.
os.environ.setdefault("XLA_FLAGS", _FLAGS)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)

rl.use_cpu_cores(int(os.environ.get("TEST_CPU_DEVICES", 2)))
jax.config.update("jax_numpy_rank_promotion", "raise")
# GPUs multiply float32 matrices at lower precision by default; the expected values here are exact.
jax.config.update("jax_default_matmul_precision", "highest")
gc.set_threshold(50_000, 20, 100)
# The compiler frees and allocates all the time, so have glibc keep the workers' memory.
os.environ.setdefault("MALLOC_TOP_PAD_", str(2**28))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))

# JAX loads its MLIR dialects afresh for each program, which is most of a small one's lowering.
_new_context = mlir.make_ir_context
_shared_context = functools.cache(_new_context)
mlir.make_ir_context = lambda: _new_context() if mlir.ir.Context.current else _shared_context()

_IN_BOTH_FORMS = "back_ends", "docs", "examples", "export", "runs"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest tests go first, or one worker would wait for the other at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_docs.py", "test_examples.py"))


def pytest_collection_finish():
    gc.freeze()  # The collector need not walk the imported libraries again and again.


def pytest_sessionfinish():
    gc.freeze()  # Nor, on the way out, gigabytes of traced programs.


@pytest.fixture(scope="session", autouse=True)
def _shared_compilations(tmp_path_factory, worker_id):
    """Equal programs compile once, whichever test and worker meets them first.

    Runs that are given one `TEST_COMPILATIONS` folder share them too.
    """
    from .helpers import QUICK  # It starts JAX, which must wait for the settings above.

    folder = tmp_path_factory.getbasetemp()
    folder = (folder if worker_id == "master" else folder.parent) / "compiled"
    folder = os.environ.get("TEST_COMPILATIONS", folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    QUICK["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    compilation_cache.reset_cache()  # Collecting the tests has compiled, and so found no folder.


@pytest.fixture(scope="module", autouse=True)
def _room_for_programs():
    """Each compiled kernel takes three memory maps, of which Linux allows a process 65,530."""
    _shared_context.cache_clear()  # A context keeps every constant that it has seen.
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _one_form(request):
    """Under a user's `jit`, a step is traced for both kinds of device. Most tests need only one."""
    if request.path.stem.removeprefix("test_") in _IN_BOTH_FORMS:
        yield
    else:
        with tracing_for(jax.default_backend()):
            yield


@pytest.fixture
def optimized():
    """Compiles as for users, for a test that spends its time running."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def without_type_checks():
    """Lets input of the wrong type reach the library's own checks, as it does for users."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture
def compilations():
    """A list that gains the name of every function that XLA compiles during the test."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def terminal():
    """Ctrl-C as in a terminal. A process started in the background inherits it as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
