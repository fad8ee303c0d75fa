"""Writes tests/lora/released: adapters that release 0.1.0 saved, and its outputs with them. They must load for ever.

The files are kept as they are. This script shows how they were made: with commit cf99413 first on PYTHONPATH.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from lora_helpers import GemmaEinsum, Holder, normal
from safetensors.numpy import save_file

from jlogp import lora

RELEASED = Path(__file__).parent / "released"
TOKENS = np.array([[0, 5, 2], [3, 3, 1]])
RENAME = {"blocks": "model.layers"}


class Model(nnx.Module):
    """It has a fused layer, which that release saved whole, and a vocabulary of 6 in tables of 8."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        fused, out = (
            GemmaEinsum("BSD,CKDH->CBSKH", (2, 2, 4, 3)),
            nnx.LinearGeneral((2, 3), 4, axis=(-2, -1), rngs=rngs),
        )
        self.embed, self.norm, self.lm_head = (
            nnx.Embed(8, 4, rngs=rngs),
            nnx.RMSNorm(4, rngs=rngs),
            nnx.Linear(4, 8, rngs=rngs),
        )
        self.blocks = nnx.List([Holder(kv_einsum=fused, out=out)])
        fill(self, nnx.Param, seed=0)

    def __call__(self, tokens):
        keys, values = self.blocks[0].kv_einsum(self.embed(tokens))
        return self.lm_head(self.norm(self.blocks[0].out(jnp.tanh(keys) * values))).materialize()[..., :6]


def fill(model, kind, seed):
    for number, (_, variable) in enumerate(nnx.to_flat_state(nnx.state(model, kind))):
        variable.set_value(jnp.asarray(0.5 * normal([seed, number], *variable.shape)))


def main():
    single, stack = Model(), Model()
    lora.apply_lora(single, ["embed", "kv_einsum"], rank=2, alpha=5, dropout=0.1)
    lora.apply_lora(single, ["out", "lm_head"], rank=3, alpha=2, use_rslora=True)
    lora.apply_lora(stack, ["kv_einsum", "lm_head"], rank=3, alpha=[1, 7])
    for model in (single, stack):
        fill(model, nnx.LoRAParam, seed=1)
        model.eval()
    fill(single.norm, nnx.Param, seed=2)
    lora.save_peft(single, RELEASED / "single", rename=RENAME, vocab_size=6, modules_to_save="norm")
    lora.save_peft(stack, RELEASED / "slot", slot=1, rename=RENAME, vocab_size=6)
    outputs = {"single": single(TOKENS), "slot": lora.with_adapters(stack, 1)(TOKENS)}
    save_file({name: np.ascontiguousarray(z) for name, z in outputs.items()}, RELEASED / "logits.safetensors")


if __name__ == "__main__":
    main()
