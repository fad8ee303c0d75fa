"""Tunix's models against files and log-probs from PEFT: see make_fixtures.py."""

import json

import adapters
import jax
import models
import numpy as np
import pytest
import qwix
from flax import nnx
from safetensors.numpy import load_file

from jlogp import lora

EXPECTED = load_file(adapters.FIXTURES / "expected.safetensors")
CONFIG, WEIGHTS, NAMES = "adapter_config.json", "adapter_model.safetensors", {"rename": lora.TUNIX_NAMES}


def assert_gives(model, expected):
    logits = models.logits(model, EXPECTED["tokens"], *models.inputs()[1:])
    np.testing.assert_allclose(jax.nn.log_softmax(logits), EXPECTED[expected], rtol=0, atol=1e-4)


def loaded(name, folder, **options):
    lora.load_peft(model := adapters.base(name), folder, **NAMES, **options)
    return model


@pytest.mark.parametrize("name", adapters.BASES)
def test_a_file_from_peft_loads_saves_and_merges(name, tmp_path):
    folder = adapters.FIXTURES / name / "peft"
    model = loaded(name, folder)
    assert_gives(model, f"{name}/peft")
    assert np.abs(EXPECTED[f"{name}/peft"] - EXPECTED[name]).max() > 0.1
    lora.save_peft(model, tmp_path, **NAMES)
    ours, theirs = load_file(tmp_path / WEIGHTS), load_file(folder / WEIGHTS)
    for key in (key for key in theirs if "lora_A" in key):  # A fused layer gives its parts back at their own ranks.
        np.testing.assert_array_equal(ours[key], theirs[key])
    assert_gives(loaded(name, tmp_path), f"{name}/peft")
    lora.merge_lora(model)
    assert not nnx.state(model, nnx.LoRAParam)
    assert_gives(model, f"{name}/peft")


@pytest.mark.parametrize("writer", adapters.WRITERS)
@pytest.mark.parametrize("name", adapters.BASES)
def test_peft_gives_our_log_probs_for_the_files_that_we_write(name, writer, tmp_path):
    model, folder = adapters.trained(adapters.WRITERS[writer](adapters.base(name))), adapters.FIXTURES / name / writer
    assert_gives(model, f"{name}/{writer}")
    lora.save_peft(model, tmp_path, **NAMES)
    assert json.loads((tmp_path / CONFIG).read_text()) == json.loads((folder / CONFIG).read_text())
    jax.tree.map(np.testing.assert_array_equal, load_file(tmp_path / WEIGHTS), load_file(folder / WEIGHTS))


def test_fused_layers_and_a_tied_head_in_a_stack():
    model = loaded("gemma_kv", adapters.FIXTURES / "gemma_kv/jlogp", slot=0, num_adapters=3)
    lora.load_peft(model, adapters.FIXTURES / "gemma_kv/peft", slot=2, **NAMES)
    for ids, names in [([0, 2], ["gemma_kv/jlogp", "gemma_kv/peft"]), ([1, -1], ["gemma_kv", "gemma_kv"])]:
        logits = models.logits(lora.with_adapters(model, ids), EXPECTED["tokens"], *models.inputs()[1:])
        expected = [EXPECTED[name][row] for row, name in enumerate(names)]
        np.testing.assert_allclose(jax.nn.log_softmax(logits), expected, rtol=0, atol=1e-4)


def test_a_qlora_adapter_from_qwix_is_saved_with_each_rules_alpha(tmp_path):
    base, arguments = models.build("llama3", tied=False), models.inputs()
    rules = [
        qwix.LoraRule(module_path=".*q_proj|lm_head", rank=2, alpha=7.0, weight_qtype="int8"),
        qwix.LoraRule(module_path=".*_proj", op_names=["dot_general"], rank=3, alpha=1.0, weight_qtype="int8"),
    ]
    quantise = qwix.PtqProvider(rules)
    theirs = jax.jit(lambda m: qwix.apply_lora_to_model(m, qwix.LoraProvider(rules), *arguments, rngs=nnx.Rngs(0)))(
        base
    )
    ours = jax.jit(lambda m: qwix.quantize_model(m, quantise, *arguments))(base)
    lora.save_peft(adapters.trained(theirs), tmp_path)
    lora.load_peft(ours, tmp_path)
    np.testing.assert_allclose(models.logits(ours, *arguments), models.logits(theirs, *arguments), atol=1e-4)

    with pytest.raises(ValueError, match="adapter from qwix, which would stay on"):
        lora.load_peft(theirs, tmp_path)
    with pytest.raises(ValueError, match="has an adapter already"):
        lora.apply_lora(theirs, "q_proj", rank=2)
    with pytest.raises(ValueError, match="alpha is unknown"):
        lora.save_peft(theirs.layers[0], tmp_path)
    with pytest.raises(ValueError, match="quantised or fused"):
        lora.save_peft(ours, tmp_path, modules_to_save="lm_head")


def test_a_saved_weight_is_not_dropped_for_a_quantised_one():
    with pytest.raises(ValueError, match=r"lm_head\.base_layer\.weight.*quantised in this model"):
        lora.load_peft(models.quantised(adapters.base("llama3")), adapters.FIXTURES / "llama3/peft", **NAMES)
