import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests spend their time in tracing and compiling, which these make cheaper without changing the compiled code.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


jax.config.update("jax_num_cpu_devices", 4)


def compile_quickly(quick):
    """Spare optimising machine code for tiny data, which then rounds differently. XLA's own rewrites stay on."""
    jax.config.update("jax_disable_most_optimizations", quick)


compile_quickly(True)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(pytestconfig):
    """Shared by the workers and kept between runs, until `pytest --cache-clear`."""
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.cache.mkdir("compiled")))


@pytest.fixture(scope="module", autouse=True)
def bounded_memory():
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def optimised():
    """For tests of accuracy at the limits of float32, and long loops: the machine code that users get."""
    jax.clear_caches()
    compile_quickly(False)
    yield
    compile_quickly(True)
