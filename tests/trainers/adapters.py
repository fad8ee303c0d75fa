"""The fixtures' base models as Tunix loads them, with adapters from jlogp and qwix. As a script, it saves those."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import models
import numpy as np
from flax import nnx
from tunix.models.gemma import params_safetensors as gemma
from tunix.models.llama3 import params as llama3
from tunix.models.qwen3 import params as qwen3

from jlogp import lora

FIXTURES = Path(__file__).parent / "fixtures"
BASES = {  # name: (Tunix's loader, the arguments of `models.build`)
    "gemma_kv": (gemma, {"family": "gemma"}),
    "gemma_qkv": (gemma, {"family": "gemma", "num_kv_heads": 4}),
    "qwen3": (qwen3, {"family": "qwen3"}),
    "llama3": (llama3, {"family": "llama3", "tied": False}),
}


@functools.cache
def _base(name):
    loader, options = BASES[name]
    config = models.build(vocab_size=24, width=16, abstract=True, **options).config
    return loader.create_model_from_safe_tensors(str(FIXTURES / name), config, dtype=jnp.float32)


def base(name):
    return nnx.clone(_base(name))


def trained(model):
    """Fills every factor with noise, as if by training."""
    rng = np.random.default_rng(0)
    for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        noise = (0.2 * rng.standard_normal(factor.shape)).astype(factor.dtype)
        factor.set_value(jax.device_put(noise, factor.sharding if factor.committed else None))
    return model


def adapt_everything(model, **options):
    lora.apply_lora(model, [*lora.find_lora_targets(model), "embedder", "lm_head"], **{"rank": 2, "alpha": 3} | options)
    return model


WRITERS = {"jlogp": adapt_everything, "qwix": models.with_qwix_lora}

if __name__ == "__main__":
    for name in BASES:
        for writer, adapt in WRITERS.items():
            lora.save_peft(trained(adapt(base(name))), FIXTURES / name / writer, rename=lora.TUNIX_NAMES)
