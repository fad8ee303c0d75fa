"""LoRA for Flax NNX: layers that hold one adapter or a stack, tools to add and merge them, and PEFT's files."""

from jlogp._base.optional import import_flax

import_flax("flax.nnx", needed_by="jlogp.lora")

from jlogp.lora.layers import LoRADense, LoRAEmbed, LoRAHead
from jlogp.lora.merge import merge_lora
from jlogp.lora.peft.load import load_peft
from jlogp.lora.peft.names import TUNIX_NAMES
from jlogp.lora.peft.save import save_peft
from jlogp.lora.targets import apply_lora, find_lora_targets, with_adapters

__all__ = [
    "TUNIX_NAMES",
    "LoRADense",
    "LoRAEmbed",
    "LoRAHead",
    "apply_lora",
    "find_lora_targets",
    "load_peft",
    "merge_lora",
    "save_peft",
    "with_adapters",
]
