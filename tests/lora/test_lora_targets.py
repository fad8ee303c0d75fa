import gc
import weakref

import jax
import numpy as np
import pytest
from flax import nnx
from lora_helpers import Holder, assert_close, call, embed, f64, linear, normal, numpy_init, snapshot, trained

from jlogp.lora import LoRADense, LoRAEmbed, LoRAHead, apply_lora, find_lora_targets, merge, merge_lora, with_adapters

TOKENS, HIDDEN = np.array([[0, 5, 2], [3, 3, 1]]), normal(1, 2, 3, 4)


def multimodal():
    blocks = nnx.List([Holder(q_proj=linear(4, 6), xq_proj=linear(4, 6)) for _ in range(2)])
    return Holder(
        vision_tower=Holder(blocks=(Holder(q_proj=linear(4, 6)),)),
        multi_modal_projector=Holder(linear_1=linear(4, 6)),
        text=Holder(embed=embed(6, 4), layers=blocks, extra={"gate": [linear(4, 6)]}, lm_head=linear(4, 6)),
    )


def test_find_leaves_out_embeddings_heads_projectors_and_vision_on_request():
    text = [f"text.layers.{i}.{name}" for i in range(2) for name in ("q_proj", "xq_proj")] + ["text.extra.gate.0"]
    model = multimodal()
    assert find_lora_targets(model) == ["vision_tower.blocks.0.q_proj", *text]
    assert find_lora_targets(model, include_vision=False) == text
    apply_lora(model, rank=2)
    assert find_lora_targets(model) == []
    assert isinstance(model.vision_tower.blocks[0].q_proj, LoRADense)
    assert isinstance(model.text.extra["gate"][0], LoRADense)


def test_weights_that_the_default_targets_pass_over_are_reported():
    experts = nnx.Einsum("ecd,edf->ecf", (2, 4, 3), kernel_init=numpy_init, rngs=nnx.Rngs(0))
    model = Holder(up=linear(4, 6), experts=experts, moe=Holder(gate=nnx.Param(normal(0, 2, 4, 3))))
    with pytest.warns(UserWarning, match=r"cannot adapt experts\.kernel, moe\.gate, so"):
        assert find_lora_targets(model) == ["up"]
    apply_lora(model, "up", rank=2)


def test_a_head_is_found_by_its_shape():
    model = Holder(tokens=embed(6, 4), block=Holder(up=linear(4, 6), output=linear(6, 4)), output=linear(4, 6))
    assert find_lora_targets(model) == ["block.up", "block.output"]


def test_targets_match_whole_parts_and_choose_the_layer():
    model = multimodal()
    apply_lora(model, ["layers.*.q_proj", "embed", "lm_head"], rank=2)
    first, second = model.text.layers
    kinds = [type(x) for x in (first.q_proj, first.xq_proj, model.text.embed, model.text.lm_head)]
    assert kinds == [LoRADense, nnx.Linear, LoRAEmbed, LoRAHead]
    assert not np.array_equal(first.q_proj.lora_a[...], second.q_proj.lora_a[...])
    model = multimodal()
    apply_lora(model, "lm_head", rank=2, lazy_head=False)
    assert type(model.text.lm_head) is LoRADense


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["xq_proj", "q_prj"], "'q_prj' matches no layer.*q_proj"), (["xq_proj", "embed"], "already"), ([], "empty")],
)
def test_a_bad_target_changes_nothing(targets, message):
    model = multimodal()
    apply_lora(model, "embed", rank=2)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        apply_lora(model, targets, rank=2)
    assert snapshot(model) == before


def test_flax_attention_with_a_stack_and_a_merged_slot():
    model = nnx.MultiHeadAttention(2, 4, decode=False, kernel_init=numpy_init, rngs=nnx.Rngs(0))
    plain = call(model, HIDDEN)
    assert find_lora_targets(model) == ["query", "key", "value", "out"]
    apply_lora(model, rank=[1, 2])
    mixed = call(with_adapters(trained(model), [1, -1]), HIDDEN)
    with pytest.raises(ValueError, match="slot must be from 0 to 1"):
        merge_lora(model)
    merge_lora(model, slot=1)
    assert_close([mixed[0], mixed[1]], [call(model, HIDDEN)[0], plain[1]])
    assert not np.allclose(mixed[0], plain[0]) and not nnx.state(model, nnx.LoRAParam)


def test_a_shared_layer_stays_shared():
    layer = linear(4, 6)
    model = Holder(first=layer, second=layer)
    apply_lora(model, rank=2)
    assert model.first is model.second
    merge_lora(model)
    assert model.first is model.second and model.first is not layer


def test_merging_a_tied_head_leaves_the_input_embedding():
    table = embed(6, 4)
    model = trained(Holder(embed=table, lm_head=LoRAHead(table, 2, softcap=0.5, vocab_size=5)))
    rows, logits = np.array(table.embedding[...]), call(model.lm_head, HIDDEN).materialize()
    merge_lora(model)
    np.testing.assert_array_equal(model.embed.embedding[...], rows)
    assert_close(call(model.lm_head, HIDDEN).materialize(), logits)
    apply_lora(model, "lm_head", rank=2)
    assert_close(call(model.lm_head, HIDDEN).materialize(), logits)


@pytest.mark.parametrize("own_head", [False, True])
def test_merging_an_embedding_leaves_a_tied_head(own_head):
    table = embed(6, 4)
    model = Holder(embed=table, **({"lm_head": table} if own_head else {}))
    apply_lora(model, "embed", rank=2)
    run = jax.jit(lambda m: (m.embed(TOKENS), (m.lm_head if own_head else m.embed).attend(HIDDEN)))
    before = run(trained(model))
    assert_close(before[1], HIDDEN @ f64(table.embedding)[0].T)
    merge_lora(model)
    assert_close(run(model), before)
    assert_close(model.embed.embedding[...][TOKENS], before[0])


def test_merge_refuses_a_layer_that_does_more_than_multiply():
    class Activated(nnx.Linear):
        def __call__(self, x):
            return nnx.relu(super().__call__(x))

    model = Holder(a=linear(4, 6), b=Activated(4, 6, kernel_init=numpy_init, rngs=nnx.Rngs(0)))
    apply_lora(model, rank=2)
    before = snapshot(model)
    with pytest.raises(TypeError, match="b cannot be merged"):
        merge_lora(model)
    assert snapshot(model) == before


def test_merge_lets_each_old_weight_go_before_the_next(monkeypatch):
    apply_lora(model := Holder(a=linear(4, 6), b=linear(4, 6)), rank=2)
    first, add, is_held = weakref.ref(model.a.base.kernel.get_value()), merge._add_update, []

    def watched(*arguments):
        gc.collect()  # `nnx.clone` leaves a cycle.
        is_held.append(first() is not None)
        return add(*arguments)

    monkeypatch.setattr(merge, "_add_update", watched)
    merge_lora(model)
    assert is_held == [True, False]


def test_scanned_layers():
    model = Holder(layers=jax.tree.map(lambda *x: jax.numpy.stack(x), *(linear(4, 4, seed) for seed in range(3))))
    run = nnx.jit(lambda m: nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(HIDDEN, m.layers))
    apply_lora(model, rank=[2, 1], dropout=0.1, rngs=nnx.Rngs(0))
    assert np.isfinite(run(with_adapters(trained(model), [1, 1]))).all()
    model.eval()
    expected, layers = HIDDEN, model.layers
    for kernel, bias, a, b in zip(*f64(layers.base.kernel, layers.bias, layers.lora_a, layers.lora_b), strict=True):
        expected = expected @ (kernel + a[1] @ b[1]) + bias
    assert_close(run(with_adapters(model, [1, 1])), expected)
    merge_lora(model, slot=1)
    assert_close(run(model), expected)


def test_adapters_that_were_made_inside_the_vmap_merge():
    layers = [trained(LoRADense(linear(4, 4, seed), [2, 2]), seed) for seed in range(2)]
    model = Holder(layers=jax.tree.map(lambda *x: jax.numpy.stack(x), *layers))
    kernel, a, b = f64(model.layers.base.kernel, model.layers.lora_a, model.layers.lora_b)
    merge_lora(model, slot=1)
    assert_close(model.layers.kernel[...], kernel + a[:, 1] @ b[:, 1])


def test_a_scan_over_layers_with_one_adapter_each():
    model = Holder(layers=jax.tree.map(lambda *x: jax.numpy.stack(x), linear(4, 4, 0), linear(4, 4, 1)))
    apply_lora(model, rank=2, alpha=6)
    layers, expected = model.layers, HIDDEN
    layers.lora_b[...] = normal(0, 2, 2, 4)
    for kernel, bias, a, b in zip(*f64(layers.base.kernel, layers.bias, layers.lora_a, layers.lora_b), strict=True):
        expected = expected @ (kernel + 3 * a @ b) + bias
    run = jax.jit(lambda m: jax.lax.scan(lambda x, layer: (layer(x), None), HIDDEN, m.layers)[0])
    assert_close(run(model), expected)
    merge_lora(model)
    assert_close(run(model), expected)


def test_a_scan_over_the_parameters_of_a_stack_alone_is_refused():
    layer = with_adapters(LoRADense(jax.tree.map(lambda x: jax.numpy.stack([x, x]), linear(4, 4)), [2, 2]), 0)
    graphdef, parameters, rest = nnx.split(layer, nnx.Param, ...)
    with pytest.raises(ValueError, match="Scan over all of them"):
        jax.lax.scan(lambda x, own: (nnx.merge(graphdef, own, rest)(x), None), HIDDEN, parameters)


def test_an_einsum_head_is_a_head():
    model = Holder(up=linear(4, 4), lm_head=nnx.Einsum("btd,dv->btv", (4, 6), kernel_init=numpy_init, rngs=nnx.Rngs(0)))
    assert find_lora_targets(model) == ["up"]
    apply_lora(model, "lm_head", rank=2)
    assert type(model.lm_head) is LoRADense


def test_a_head_with_its_own_call_is_called():
    class Halved(nnx.Embed):
        def attend(self, query):
            return super().attend(query) / 2

    model = Holder(lm_head=Halved(6, 4, embedding_init=numpy_init, rngs=nnx.Rngs(0)))
    apply_lora(model, "lm_head", rank=2)
    table, a, b = f64(model.lm_head.base.embedding, trained(model).lm_head.lora_a, model.lm_head.lora_b)
    assert_close(jax.jit(lambda m: m.lm_head.attend(HIDDEN))(model), HIDDEN @ (table.T / 2 + a @ b))
    with pytest.raises(TypeError, match="lm_head cannot be merged"):
        merge_lora(model)


class Embedder(nnx.Module):
    def __init__(self):
        self.input_embedding = nnx.Param(jax.numpy.asarray(normal(0, 6, 4)))

    def encode(self, tokens):
        return 2 * self.input_embedding[...][tokens]

    def decode(self, hidden):
        return hidden @ self.input_embedding[...].T


@pytest.mark.parametrize("steps", [["embedder", "lm_head"], ["lm_head", "embedder"]], ids=str)
@pytest.mark.parametrize("merge_each", [False, True])
def test_an_embedders_two_uses_have_an_adapter_each(steps, merge_each):
    model = Holder(embedder=Embedder())
    run = jax.jit(lambda m: [m.embedder.encode(TOKENS), m.embedder.decode(HIDDEN)])
    tables = dict.fromkeys(steps, f64(model.embedder.input_embedding)[0])
    for target in steps:
        apply_lora(model, target, rank=2)
        layer = model.embedder if target == "embedder" else model.embedder.head
        layer.lora_a[...], layer.lora_b[...] = a, b = normal(1, *layer.lora_a.shape), normal(2, *layer.lora_b.shape)
        tables[target] = tables[target] + (a @ b if target == "embedder" else (a @ b).T)
        if merge_each:
            merge_lora(model)
    expected = [2 * tables["embedder"][TOKENS], HIDDEN @ tables["lm_head"].T]
    assert_close(run(model), expected)
    if not merge_each:
        merge_lora(model)
        assert_close(run(model), expected)
    with pytest.raises(AttributeError, match="would skip the adapter"):
        _ = model.embedder.input_embedding


def test_only_the_targeted_place_of_a_repeated_layer_is_wrapped():
    model = Holder(layers=[linear(4, 6)] * 2)
    apply_lora(model, "layers.1", rank=2)
    assert [type(layer) for layer in model.layers] == [nnx.Linear, LoRADense]


def test_a_merged_embedding_attends_as_it_did():
    """The classifier is no head for this table, and the subclass's own `attend` stays."""

    class Halved(nnx.Embed):
        def attend(self, query):
            return query @ self.embedding[...].T / 2

    model = Holder(embed=Halved(6, 4, embedding_init=numpy_init, rngs=nnx.Rngs(0)), head=linear(4, 2))
    (table,) = f64(model.embed.embedding)
    apply_lora(model, "embed", rank=2)
    rows = call(trained(model).embed, TOKENS)
    merge_lora(model)
    assert_close(jax.jit(lambda m: [m.embed(TOKENS), m.embed.attend(HIDDEN)])(model), [rows, HIDDEN @ table.T / 2])


def test_a_head_over_a_merged_embedding_reads_the_table_that_attend_does():
    model = trained(Holder(embed=LoRAEmbed(table := embed(6, 4), 2)))
    merge_lora(model)
    assert_close(call(LoRAHead(model.embed, 2), HIDDEN).materialize(), HIDDEN @ f64(table.embedding)[0].T)
