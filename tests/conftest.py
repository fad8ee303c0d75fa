import jax
import pytest
from hypothesis import HealthCheck, settings

from jlogp._api import call as request
from jlogp._logits import adapters
from jlogp._sweep import plan

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile(
    "jlogp", deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("jlogp")


@pytest.fixture
def set_tiles(monkeypatch):
    """Make small inputs take many tiles: `set_tiles(rows, columns)`, with a CPU's loops or an accelerator's."""
    platforms = {False: plan.CPU._replace(stash=0), True: plan.ACCELERATOR}

    def set_tiles(rows=4, columns=8, accelerator=False):
        tiny = platforms[accelerator]._replace(
            rows=(rows, rows),
            tile=rows * columns,
            array_block=0,
            wide_block=0,
            gathered=0,
            few_rows=0,
        )
        monkeypatch.setattr(plan, "CPU", tiny)
        monkeypatch.setattr(plan, "ACCELERATOR", tiny)
        monkeypatch.setattr(plan, "LANES", 1)
        monkeypatch.setattr(plan, "CHEAP_COPY", 50)
        monkeypatch.setattr(adapters, "DOWN_BLOCK", rows)
        request._run_jitted.clear_cache()

    yield set_tiles
    request._run_jitted.clear_cache()
