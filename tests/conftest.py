import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

# Tracing makes so many objects that the default threshold would have the collector scan JAX's caches again and again.
gc.set_threshold(50_000)
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "jlogp", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("jlogp")


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX compiles a program."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def optimisation(request):
    """Compiling is most of the suite's time, so tests of tiny programs may ask for less optimised machine code.

    Tests of bits, of rounding and of memory must not: those depend on the code that users get.
    """
    is_quick = request.node.get_closest_marker("quick_compile") is not None
    jax.config.update("jax_disable_most_optimizations", is_quick)
