"""Against files and log-probs that PEFT wrote: see make_fixtures.py."""

import functools
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import make_released_fixture as released
import numpy as np
import pytest
from flax import nnx
from lora_helpers import (
    GemmaEinsum,
    Holder,
    assert_close,
    call,
    embed,
    f64,
    linear,
    normal,
    numpy_init,
    snapshot,
    trained,
)
from safetensors.numpy import load_file, save_file

import jlogp
from examples import llama
from jlogp.lora import LoRAEmbed, LoRAHead, apply_lora, load_peft, merge_lora, save_peft, with_adapters

pytestmark = pytest.mark.quick_compile

FIXTURES = Path(__file__).parent / "fixtures"
CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
EXPECTED = load_file(FIXTURES / "expected.safetensors")
TOKENS = EXPECTED["tokens"]
Q_PROJ = f"{PREFIX}model.layers.1.self_attn.q_proj"
ADAPTERS = dict.fromkeys(
    [
        "everything",
        "patterns",
        "bfloat16",
        "tied_adapters",
        "trained_table",
        "copied_head",
        "copied_table",
        "copied_tied",
    ],
    "tied",
) | {"biases": "untied", "conv1d": "gpt2"}


class GPT2(nnx.Module):
    """One block with one head. Its output head is `attend`, as in most Flax models."""

    def __init__(self):
        norm = functools.partial(nnx.LayerNorm, 8, epsilon=1e-5, rngs=nnx.Rngs(0))
        attn, mlp = Holder(c_attn=linear(8, 24), c_proj=linear(8, 8)), Holder(c_fc=linear(8, 12), c_proj=linear(12, 8))
        block = Holder(ln_1=norm(), attn=attn, ln_2=norm(), mlp=mlp)
        self.transformer = Holder(wte=embed(24, 8), wpe=embed(6, 8), h=[block], ln_f=norm())
        weights = load_file(FIXTURES / "gpt2/model.safetensors")
        for (*path, name), parameter in nnx.to_flat_state(nnx.state(self)):
            parameter.set_value(jnp.asarray(weights[".".join([*map(str, path), name if name == "bias" else "weight"])]))

    def __call__(self, tokens):
        model, block = self.transformer, self.transformer.h[0]
        x = model.wte(tokens) + model.wpe(np.arange(6))[None]
        qkv = jnp.split(block.attn.c_attn(block.ln_1(x))[:, :, None], 3, axis=-1)
        x += block.attn.c_proj(jax.nn.dot_product_attention(*qkv, is_causal=True)[:, :, 0])
        x += block.mlp.c_proj(jax.nn.gelu(block.mlp.c_fc(block.ln_2(x))))
        return model.wte.attend(model.ln_f(x))


@functools.cache
def _base(name):
    return GPT2() if name == "gpt2" else llama.load_model(str(FIXTURES / name))


def base(name="tied"):
    return nnx.clone(_base(name))


@jax.jit
def logprobs(model, tokens=TOKENS):
    logits = model(tokens)
    return jax.nn.log_softmax(logits.materialize() if isinstance(logits, jlogp.LazyLogits) else logits)


def edited(tmp_path, name, tensors=lambda tensors: None, **fields):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "edited")
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))
    weights = load_file(folder / WEIGHTS)
    tensors(weights)
    save_file(weights, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("name", ADAPTERS)
def test_loads_as_in_peft_and_saves_the_same(name, tmp_path):
    model, again = base(ADAPTERS[name]), base(ADAPTERS[name])
    load_peft(model, FIXTURES / name)
    assert_close(logprobs(model), EXPECTED[name], 1e-4)
    assert np.abs(EXPECTED[name] - EXPECTED[ADAPTERS[name]]).max() > 0.1
    save_peft(model, tmp_path)
    ours, theirs = load_file(tmp_path / WEIGHTS), load_file(FIXTURES / name / WEIGHTS)
    assert {key for key in theirs if "lora_" in key} <= set(ours)
    for key in set(ours) & set(theirs):
        np.testing.assert_array_equal(ours[key], theirs[key].astype(np.float32))
    load_peft(again, tmp_path)
    assert_close(logprobs(again), EXPECTED[name], 1e-4)


def test_merged_and_switched_off():
    model = base()
    load_peft(model, FIXTURES / "everything")
    assert_close(logprobs(with_adapters(model, -1)), EXPECTED["tied"], 1e-4)
    merge_lora(model)
    assert_close(logprobs(model), EXPECTED["everything"], 1e-4)


def test_slots_of_a_stack(tmp_path):
    model, names = base(), ["everything", "patterns", "bfloat16", "tied"]
    for slot, name in [(1, "everything"), (0, "everything"), (1, "patterns"), (2, "bfloat16")]:
        load_peft(model, FIXTURES / name, slot=slot, num_adapters=4)
    for ids in ([0, 1], [2, 3]):
        expected = np.stack([EXPECTED[names[slot]][row] for row, slot in enumerate(ids)])
        assert_close(logprobs(with_adapters(model, ids)), expected, 1e-4)
    before = snapshot(model)
    for name, options, message in [
        ("patterns", {}, "with slot="),
        ("patterns", {"slot": 4}, "from 0 to 3"),
        ("patterns", {"slot": 0, "num_adapters": 2}, "stacks of one size"),
        ("copied_head", {"slot": 0}, "changes a base weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_peft(model, FIXTURES / name, **options)
    assert snapshot(model) == before

    save_peft(model, tmp_path, slot=1)  # its layers differ in rank and in rank-stabilised scaling
    assert load_file(tmp_path / WEIGHTS)[f"{Q_PROJ}.lora_A.weight"].shape == (5, 8)
    load_peft(alone := base(), tmp_path)
    assert_close(logprobs(alone), EXPECTED["patterns"], 1e-4)


def test_swapping_a_slot_keeps_the_structure_and_reaches_views():
    model = base()
    load_peft(model, FIXTURES / "everything", slot=0, num_adapters=2)
    view = with_adapters(model, 1)
    before = jax.tree.structure(view), jax.tree.map(np.shape, jax.tree.leaves(view))
    load_peft(model, FIXTURES / "tied_adapters", slot=1)
    assert (jax.tree.structure(view), jax.tree.map(np.shape, jax.tree.leaves(view))) == before
    assert_close(logprobs(view), EXPECTED["tied_adapters"], 1e-4)


def test_a_second_load_leaves_nothing_of_the_first():
    model = base()
    load_peft(model, FIXTURES / "everything")
    load_peft(model, FIXTURES / "patterns")
    assert_close(logprobs(model), EXPECTED["patterns"], 1e-4)
    load_peft(model, FIXTURES / "trained_table")
    with pytest.raises(ValueError, match="fresh copy of the base model"):
        load_peft(model, FIXTURES / "patterns")


def test_saved_config_and_rename(tmp_path):
    def make():
        query = nnx.LinearGeneral(4, (2, 3), kernel_init=numpy_init, rngs=nnx.Rngs(0))
        return Holder(blocks=[Holder(query=query, norm=nnx.RMSNorm(4, rngs=nnx.Rngs(0)))])

    model, again, rename = make(), make(), {"blocks": "model.layers", "query": "self_attn.q_proj"}
    apply_lora(model, rank=16, alpha=32, use_rslora=True)
    trained(model).blocks[0].norm.scale[...] = jnp.arange(4.0)
    save_peft(model, tmp_path / "new/folder", rename=rename, modules_to_save="norm", base_model="some/model")
    assert json.loads((tmp_path / "new/folder" / CONFIG).read_text()) == {
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "some/model", "inference_mode": True,
        "bias": "none", "r": 16, "lora_alpha": 32, "use_rslora": True, "lora_dropout": 0.0,
        "target_modules": ["model.layers.0.self_attn.q_proj"], "modules_to_save": ["model.layers.0.norm"],
    }  # fmt: skip
    saved = load_file(tmp_path / "new/folder" / WEIGHTS)[f"{PREFIX}model.layers.0.self_attn.q_proj.lora_B.weight"]
    np.testing.assert_array_equal(saved, model.blocks[0].query.lora_b[...].reshape(16, 6).T)
    with pytest.raises(ValueError, match=r"no layer named model\.layers\.0\.self_attn\.q_proj.*rename"):
        load_peft(again, tmp_path / "new/folder")
    load_peft(again, str(tmp_path / "new/folder"), rename=rename)
    assert_close(jax.tree.leaves(again), jax.tree.leaves(model), 0)


def test_files_are_in_token_order_whatever_the_layout(tmp_path):
    layout, table = jlogp.VocabLayout(20, 4, num_shards=2, padded_size=28), base().lm_head.embedding[...]
    padded = embed(28, 8)
    padded.embedding[...] = table[layout.token_ids]
    model = base()
    model.model.embed_tokens = LoRAEmbed(padded, 1, vocab_size=layout)
    model.lm_head = LoRAHead(model.model.embed_tokens, 1)
    load_peft(model, FIXTURES / "everything")
    assert_close(logprobs(model), EXPECTED["everything"], 1e-4)
    save_peft(model, tmp_path)
    theirs = load_file(FIXTURES / "everything" / WEIGHTS)
    for key, tensor in load_file(tmp_path / WEIGHTS).items():
        np.testing.assert_array_equal(tensor, theirs[key])
    merge_lora(model)
    assert_close(logprobs(model), EXPECTED["everything"], 1e-4)


@pytest.mark.parametrize("asks_for_tying", [False, True])
def test_a_copied_table_leaves_an_attending_head(asks_for_tying, tmp_path):
    """PEFT does not tie a table that is named `wte`, even if it is asked to."""
    folder = edited(
        tmp_path,
        "conv1d",
        lambda tensors: tensors.update({f"{PREFIX}transformer.wte.weight": normal(5, 24, 8)}),
        modules_to_save=["c_proj", "ln_f", "wte"],
        ensure_weight_tying=asks_for_tying,
    )
    model, hidden = base("gpt2"), normal(1, 3, 8)
    load_peft(model, folder)
    assert_close(model.transformer.wte(TOKENS), normal(5, 24, 8)[TOKENS])
    assert_close(model.transformer.wte.attend(hidden), hidden @ f64(base("gpt2").transformer.wte.embedding)[0].T)


def test_config_as_an_editor_saves_it(tmp_path):
    folder = edited(tmp_path, "patterns", option_of_a_newer_peft=False)
    (folder / CONFIG).write_bytes((folder / CONFIG).read_text().replace(", ", ",\r\n").encode("utf-8-sig"))
    load_peft(model := base(), folder)
    assert_close(logprobs(model), EXPECTED["patterns"], 1e-4)


def assert_refused(folder, message, error=ValueError):
    model = base()
    apply_lora(model, "0.self_attn.q_proj", rank=2)
    before = snapshot(trained(model))
    with pytest.raises(error, match=message):
        load_peft(model, folder)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [0]),
        ("target_parameters", ["experts.down_proj"]),
        ("use_bdlora", {"nblocks": 2}),
        ("kasa_config", {"beta": 0.1}),
    ],
)
def test_unsupported_options_are_refused_by_name(field, value, tmp_path):
    assert_refused(edited(tmp_path, "patterns", **{field: value}), field)


@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        (lambda t: t.pop(f"{Q_PROJ}.lora_B.weight"), {}, "q_proj is a LoRADense and needs"),
        (lambda t: t.update({f"{Q_PROJ}.lora_B.weight": normal(0, 2, 8)}), {}, r"\(2, 8\).*imply \(8, 2\)"),
        (lambda t: t.update({f"{Q_PROJ}.lora_B.weight": np.ones((8, 2), np.int8)}), {}, "int8"),
        (lambda t: t.update({f"{Q_PROJ}.lora_magnitude_vector": normal(0, 8)}), {}, "lora_magnitude_vector"),
        (lambda t: t.update({f"{Q_PROJ}.base_layer.bias": normal(0, 8)}), {}, "has only the parameters"),
        (lambda t: t.update({f"{PREFIX}lm_head.base_layer.weight": normal(0, 24, 8)}), {}, "different values"),
        (lambda t: t.update({f"{PREFIX}score.weight": normal(0, 2, 8)}), {}, "no layer named score"),
        (lambda t: t.clear(), {}, "no LoRA tensors"),
        (lambda t: None, {"r": 3}, "imply"),
        (lambda t: None, {"r": 2.5}, "r=2.5"),
        (lambda t: None, {"target_modules": ["q_proj"]}, "does not target"),
        (lambda t: None, {"layers_to_transform": 0}, "does not target"),
        (lambda t: None, {"rank_pattern": {"(": 2}}, "regular expression"),
        (lambda t: None, {"use_rslora": "false"}, "use_rslora"),
    ],
)
def test_a_bad_file_changes_nothing(change, fields, message, tmp_path):
    assert_refused(edited(tmp_path, "everything", change, **fields), message)


@pytest.mark.parametrize("version", [None, "0.9.0", "0.22.0", "unknown"])
def test_a_trainers_own_fields_and_a_rank_written_as_a_float(version, tmp_path):
    fields = {"unsloth_training_method": "lora", "unsloth_load_in_4bit": True, "peft_version": version}
    ranks = {r"layers\.1\..*q_proj": 5.0, "q_proj": 1.0}
    load_peft(model := base(), edited(tmp_path, "patterns", r=3.0, rank_pattern=ranks, **fields))
    assert_close(logprobs(model), EXPECTED["patterns"], 1e-4)


@pytest.mark.parametrize("version", ["0.22.1.dev0@UNKNOWN", "0.100.0", "1.0"])
def test_an_unknown_field_from_a_newer_peft_is_refused(version, tmp_path):
    assert_refused(edited(tmp_path, "patterns", use_newer=True, peft_version=version), "newer than.*use_newer=True")


def test_modules_to_save_match_at_a_dot(tmp_path):
    """PEFT does not take `tokens` for `embed_tokens`, so the table is loaded in place and stays tied."""
    load_peft(model := base(), edited(tmp_path, "trained_table", modules_to_save=["tokens"]))
    assert_close(logprobs(model), EXPECTED["trained_table"], 1e-4)


def test_loaded_dropout_has_no_state_and_is_off_until_it_is_switched_on():
    load_peft(model := base(), FIXTURES / "everything")
    layer, x = model.model.layers[0].mlp.up_proj, np.ones((50, 8), np.float32)
    assert len(np.unique(call(layer, x), axis=0)) == 1
    model.train()
    assert len(np.unique(call(layer, x), axis=0)) > 1 and not nnx.state(model, nnx.Not(nnx.Param))


def test_a_new_alpha_reaches_views_and_graphs_made_before_the_load(tmp_path):
    def make(alpha):
        apply_lora(model := Holder(layer=linear(4, 6)), rank=2, alpha=alpha)
        return model

    model, saved, x = make(8), trained(make(32)), normal(1, 3, 4)
    view, graphdef = with_adapters(model, 0), nnx.graphdef(model)
    save_peft(saved, tmp_path)
    load_peft(model, tmp_path)
    for other in (view, nnx.merge(graphdef, nnx.state(model))):
        assert_close(call(other.layer, x), call(saved.layer, x))


@pytest.mark.parametrize("lazy_head", [False, True])
def test_a_loaded_head_gives_an_array_unless_it_is_asked_to_be_lazy(lazy_head, tmp_path):
    model, x = Holder(lm_head=linear(4, 6)), normal(1, 3, 4)
    apply_lora(saved := nnx.clone(model), "lm_head", rank=2)
    save_peft(trained(saved), tmp_path)
    load_peft(model, tmp_path, **{"lazy_head": True} if lazy_head else {})
    logits, expected = call(model.lm_head, x), np.asarray(call(saved.lm_head, x))
    assert isinstance(logits, jlogp.LazyLogits) == lazy_head
    assert_close(jax.lax.top_k(jnp.asarray(logits) if lazy_head else logits, 6)[0], -np.sort(-expected))


def test_a_view_from_before_a_load_is_not_a_mix_of_two_adapters(tmp_path):
    model, x = nnx.Sequential(linear(4, 4), linear(4, 4, seed=1)), normal(1, 3, 4)
    apply_lora(saved := nnx.clone(model), rank=2)
    save_peft(trained(saved), tmp_path)
    apply_lora(model, "layers.0", rank=2, alpha=7, num_adapters=2)
    view = with_adapters(trained(model, seed=2), 1)
    before = call(view, x)
    load_peft(model, tmp_path, slot=1)
    assert_close([call(view, x), call(with_adapters(model, 1), x)], [before, call(saved, x)])


def test_an_adapter_that_replaced_base_weights_cannot_be_switched_off():
    load_peft(model := base(), FIXTURES / "copied_head")
    with pytest.raises(ValueError, match="would not give the base model"):
        with_adapters(model, -1)
    on, off = jax.jit(lambda ids: logprobs(with_adapters(model, ids)))(np.array([0, -1]))
    assert_close(on, EXPECTED["copied_head"][0], 1e-4)
    assert np.isnan(off).all()


def test_a_loaded_head_keeps_the_bias_that_masks_its_padding(tmp_path):
    model = Holder(up=linear(4, 4), lm_head=linear(4, 8))
    model.lm_head.bias[6:] = -1e9
    apply_lora(saved := Holder(up=linear(4, 4), lm_head=linear(4, 6, seed=1)), "up", rank=2)
    save_peft(saved, tmp_path, modules_to_save="lm_head")
    load_peft(model, tmp_path, vocab_size=6)
    assert_close(model.lm_head.bias[...], np.r_[saved.lm_head.bias[...], -1e9, -1e9])


def test_an_adapter_that_peft_would_ignore_is_not_saved(tmp_path):
    model = Holder(attn=Holder(sinks=nnx.Param(normal(0, 2)), q_proj=linear(4, 6)))
    apply_lora(model, rank=2)
    with pytest.raises(ValueError, match=r"PEFT would ignore the adapter of attn\.q_proj"):
        save_peft(model, tmp_path, modules_to_save="attn")


@pytest.mark.parametrize("name", ["single", "slot"])
def test_adapters_of_the_first_release_load_whole(name):
    load_peft(model := released.Model(), released.RELEASED / name, rename=released.RENAME, vocab_size=6, lazy_head=True)
    assert_close(call(model, released.TOKENS), load_file(released.RELEASED / "logits.safetensors")[name])


def test_a_fused_layer_that_is_given_another_name_is_saved_whole(tmp_path):
    apply_lora(model := released.Model(), "kv_einsum", rank=2)
    for rename, names in [(None, {"k_proj", "v_proj"}), ({"kv_einsum": "kv_proj"}, {"kv_proj"})]:
        save_peft(model, tmp_path, rename=rename)
        assert {key.split(".")[-3] for key in load_file(tmp_path / WEIGHTS)} == names


def test_the_parts_of_a_fused_layer_do_not_overwrite_another_layer(tmp_path):
    model = Holder(kv_einsum=GemmaEinsum("BSD,CKDH->CBSKH", (2, 2, 4, 3)), k_proj=linear(4, 6))
    again = nnx.clone(model)
    apply_lora(model, rank=2)
    save_peft(trained(model), tmp_path)
    load_peft(again, tmp_path)
    assert_close(jax.tree.leaves(again), jax.tree.leaves(model), 0)


def test_an_adapter_that_the_file_cannot_hold_is_not_left_out(tmp_path):
    model = Holder(up=linear(4, 6), other=nnx.LoRA(4, 2, 6, a_initializer=numpy_init, rngs=nnx.Rngs(0)))
    apply_lora(model, "up", rank=2)
    with pytest.raises(ValueError, match=r"other\.lora_a is part of an adapter that has no place"):
        save_peft(model, tmp_path)


def test_dora_a_pickle_and_damaged_files_are_refused(tmp_path):
    assert_refused(FIXTURES / "dora", "use_dora")
    assert_refused(tmp_path, CONFIG, FileNotFoundError)
    folder = edited(tmp_path, "patterns")
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-5])
    assert_refused(folder, "cannot be read")
    (folder / CONFIG).write_text("{")
    assert_refused(folder, "not valid JSON")
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert_refused(folder, "pickle")
    (folder / "adapter_model.bin").rename(folder / "adapters.safetensors")
    assert_refused(folder, "mlx-lm's format")


@pytest.mark.parametrize(("step", "number"), [("fsync", 1), ("fsync", 2), *(("replace", n) for n in range(1, 5))])
def test_a_failed_save_leaves_the_old_files(step, number, tmp_path, monkeypatch):
    folder, model = edited(tmp_path, "patterns"), Holder(layer=linear(4, 6))
    apply_lora(model, rank=2)
    before, real, calls = {file.name: file.read_bytes() for file in folder.iterdir()}, getattr(os, step), []

    def failing(*arguments):
        calls.append(step)
        if len(calls) == number:
            raise OSError("No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, step, failing)
    with pytest.raises(OSError, match="No space"):
        save_peft(model, folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_save_refuses_what_peft_would_load_wrongly(tmp_path):
    model = base()
    load_peft(model, FIXTURES / "copied_head")
    apply_lora(model, "lm_head", rank=2)
    with pytest.raises(ValueError, match="own copy of a tied weight"):
        save_peft(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_insides_of_a_saved_module_are_passed_over(tmp_path):
    """PEFT adds them if the vocabulary was resized. A converted CorDA adapter keeps that method's settings."""
    extra = {f"{PREFIX}lm_head.{part}.weight": normal(0, 24, 8) for part in ("original_module", "modules_to_save")}
    folder = edited(tmp_path, "copied_head", lambda t: t.update(extra), corda_config={"corda_method": "ipm"})
    load_peft(model := base(), folder)
    assert_close(logprobs(model), EXPECTED["copied_head"], 1e-4)


def test_a_table_and_head_saved_alike_reach_attend(tmp_path):
    tables = {f"{PREFIX}{name}.weight": normal(5, 24, 8) for name in ("transformer.wte", "lm_head")}
    folder = edited(
        tmp_path, "conv1d", lambda t: t.update(tables), modules_to_save=["c_proj", "ln_f", "wte", "lm_head"]
    )
    load_peft(model := base("gpt2"), folder)
    assert_close(model.transformer.wte.attend(hidden := normal(1, 3, 8)), hidden @ normal(5, 24, 8).T)


def test_a_copied_table_keeps_its_own_call(tmp_path):
    class Scaled(nnx.Embed):
        def __call__(self, tokens):
            return 2 * self.embedding[...][tokens]

    table = {f"{PREFIX}transformer.wte.weight": normal(5, 24, 8)}
    folder = edited(tmp_path, "conv1d", lambda t: t.update(table), modules_to_save=["c_proj", "ln_f", "wte"])
    model = base("gpt2")
    model.transformer.wte = Scaled(24, 8, embedding_init=numpy_init, rngs=nnx.Rngs(0))
    load_peft(model, folder)
    assert_close(model.transformer.wte(TOKENS), 2 * normal(5, 24, 8)[TOKENS])


def test_a_tied_table_is_not_loaded_over_an_untied_copy():
    load_peft(model := base(), FIXTURES / "copied_table")
    with pytest.raises(ValueError, match="fresh copy of the base model"):
        load_peft(model, FIXTURES / "trained_table")


def test_a_trained_bias_is_saved_without_its_weight(tmp_path):
    folder = edited(
        tmp_path, "conv1d", lambda t: t.update({f"{PREFIX}transformer.h.0.mlp.c_fc.base_layer.bias": normal(0, 12)})
    )
    load_peft(model := base("gpt2"), folder)
    save_peft(model, tmp_path)
    assert_close(load_file(tmp_path / WEIGHTS), load_file(folder / WEIGHTS), 0)


def test_loading_clears_a_diverged_adapter():
    apply_lora(model := base(), ["o_proj", "embed_tokens"], rank=2)
    for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        factor.set_value(np.full(factor.shape, np.nan, np.float32))
    load_peft(model, FIXTURES / "patterns")
    assert_close(logprobs(model), EXPECTED["patterns"], 1e-4)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_padding_that_was_trained_is_saved(use_rslora, tmp_path):
    model, again = (Holder(layer=linear(4, 6)) for _ in range(2))
    apply_lora(model, rank=[1, 3], alpha=2, use_rslora=use_rslora)
    model.layer.lora_a[...], model.layer.lora_b[...] = a, b = normal(0, 2, 4, 3), normal(1, 2, 3, 6)
    save_peft(model, tmp_path, slot=0)
    load_peft(again, tmp_path)
    merge_lora(again)
    assert_close(again.layer.kernel[...], f64(model.layer.base.kernel)[0] + 2 * a[0] @ b[0])


def test_a_shared_block_cannot_take_two_adapters(tmp_path):
    apply_lora(model := Holder(blocks=[Holder(up=linear(4, 6)) for _ in range(2)]), rank=2)
    save_peft(trained(model), tmp_path)
    with pytest.raises(ValueError, match="different adapters"):
        load_peft(Holder(blocks=[Holder(up=linear(4, 6))] * 2), tmp_path)


def test_vocab_size_leaves_a_longer_table_of_positions_whole(tmp_path):
    model = Holder(tokens=embed(8, 4), positions=embed(12, 4), lm_head=linear(4, 8))
    apply_lora(model, ["tokens", "positions"], rank=2)
    save_peft(model, tmp_path, vocab_size=6)
    saved = load_file(tmp_path / WEIGHTS)
    assert [saved[f"{PREFIX}{name}.lora_embedding_A"].shape[1] for name in ("tokens", "positions")] == [6, 12]
    del model.lm_head
    with pytest.raises(ValueError, match=r"fits tables of \[8, 12\]"):
        save_peft(model, tmp_path, vocab_size=6)
