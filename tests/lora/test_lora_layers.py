import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
    log_softmax,
    normal,
    numpy_init,
    trained,
)

import jlogp
from jlogp.lora import LoRADense, LoRAEmbed, LoRAHead, merge_lora, with_adapters

pytestmark = pytest.mark.quick_compile

INITS = {"kernel_init": numpy_init, "rngs": nnx.Rngs(0)}
ADAPTERS = nnx.DiffState(0, nnx.LoRAParam)
TOKENS = np.array([[0, 5, 2], [3, 3, 1]])


PROJECTIONS = {  # base, input shape, and the update from x, a and b
    "linear": (lambda: linear(4, 6), (2, 3, 4), "btd,dr,rf->btf"),
    "to heads": (lambda: nnx.LinearGeneral(4, (2, 3), **INITS), (2, 3, 4), "btd,dr,rnh->btnh"),
    "from heads": (lambda: nnx.LinearGeneral((5, 3), 4, axis=(-1, 1), **INITS), (2, 5, 7, 3), "bnth,nhr,rd->btd"),
    "einsum": (lambda: nnx.Einsum("...d,ndh->...nh", (2, 4, 3), (2, 3), **INITS), (2, 3, 4), "btd,dr,rnh->btnh"),
    "gemma kv": (lambda: GemmaEinsum("BSD,CKDH->CBSKH", (2, 5, 4, 3)), (2, 3, 4), "bsd,dr,rckh->cbskh"),
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_dense_starts_as_its_base_adds_the_update_and_merges(name):
    make, shape, equation = PROJECTIONS[name]
    base, x = make(), normal(1, *shape)
    model, plain = Holder(layer=LoRADense(base, 2, alpha=3)), call(base, x)
    np.testing.assert_array_equal(call(model.layer, x), plain)
    layer = trained(model).layer
    expected = plain + 1.5 * np.einsum(equation, *f64(x, layer.lora_a, layer.lora_b))
    assert_close(call(layer, x), expected)
    np.testing.assert_array_equal(call(with_adapters(layer, -1), x), plain)
    merge_lora(model)
    assert type(model.layer) is type(base)
    assert_close(call(model.layer, x), expected)
    np.testing.assert_array_equal(call(base, x), plain)


@pytest.mark.parametrize("fault", ["own __call__", "quantised to int8"])
def test_merge_refuses_an_einsum_that_would_change_the_update(fault):
    class Scaled(GemmaEinsum):
        def __call__(self, x):
            return jnp.einsum(self.einsum_str, x, 0.5 * self.w[...])

    base = (Scaled if fault == "own __call__" else GemmaEinsum)("...d,df->...f", (4, 6))
    if "int8" in fault:
        base.w = nnx.Param(base.w[...].astype(jnp.int8))
    with pytest.raises(TypeError, match=f"layer cannot be merged.*{fault}"):
        merge_lora(Holder(layer=LoRADense(base, 2)))


@pytest.mark.parametrize(
    ("product", "can_merge"),
    [
        (lambda x, w: (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16) + 0.1).astype(jnp.float32), True),
        (lambda x, w: x @ w.T, False),
        (lambda x, w: 30 * jnp.tanh(x @ w / 30), False),
        (lambda x, w: x @ (jnp.round(w / jnp.abs(w).max() * 127) * jnp.abs(w).max() / 127), False),
    ],
    ids=["mixed precision", "transposed", "capped", "int8"],
)
def test_merge_tries_a_modules_own_product(product, can_merge):
    own = type("Own", (GemmaEinsum,), {"__call__": lambda self, x: product(x, self.w[...])})
    with contextlib.nullcontext() if can_merge else pytest.raises(TypeError, match="cannot be merged"):
        merge_lora(Holder(layer=LoRADense(own("btd,df->btf", (16, 16)), 2)))


def test_dense_passes_on_call_arguments_attributes_and_dtype():
    layer = trained(LoRADense(nnx.Einsum("btd,df->btf", (4, 6), dtype=jnp.bfloat16, **INITS), 2))
    x = normal(1, 2, 3, 4)
    y = call(layer, x)
    assert y.dtype == jnp.bfloat16 and layer.kernel_shape == (4, 6)
    other = jax.jit(lambda m: (m(x, "btd,df->ftb"), m(x, einsum_str="btd,df->ftb", out_sharding=None)))(layer)
    assert_close(f64(*other), 2 * f64(y.T), 2e-2)
    with pytest.raises(ValueError, match="contracts other kernel axes"):
        jax.eval_shape(lambda: layer(normal(1, 2, 6), "bf,df->bd"))
    with pytest.raises(AttributeError, match="would skip the adapter"):
        _ = layer.kernel


def test_rank_stabilised_scale_is_8_not_2():
    layer, x = trained(LoRADense(linear(4, 6), 16, alpha=32, use_rslora=True)), normal(1, 3, 4)
    a, b, kernel, bias = f64(layer.lora_a, layer.lora_b, layer.base.kernel, layer.base.bias)
    assert_close(call(layer, x), x @ kernel + bias + 8 * x @ a @ b)


def test_training_moves_only_the_chosen_adapters_within_their_ranks():
    layer, x, ids = LoRADense(linear(4, 6), [1, 3, 2], alpha=[2, 3, 4]), normal(1, 2, 3, 4), np.array([0, 2])
    optimizer, before = nnx.Optimizer(layer, optax.adam(0.05), wrt=nnx.LoRAParam), nnx.clone(layer)

    @nnx.jit
    def step(layer, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean(with_adapters(m, ids)(x) ** 2), argnums=ADAPTERS)(layer)
        optimizer.update(layer, grads)
        return loss

    losses = [step(layer, optimizer) for _ in range(30)]
    assert losses[-1] < 0.6 * losses[0]
    a, b, old_a = f64(layer.lora_a, layer.lora_b, before.lora_a)
    assert [np.count_nonzero(x.any(0)) for x in a] == [1, 3, 2] and [np.count_nonzero(x.any(1)) for x in b] == [1, 0, 2]
    np.testing.assert_array_equal(a[1], old_a[1])
    np.testing.assert_array_equal(layer.base.kernel[...], before.base.kernel[...])


def test_switching_adapters_does_not_recompile():
    traces, x = [], normal(1, 2, 3, 4)
    run = nnx.jit(lambda model: traces.append(1) or model(x))
    single = trained(nnx.Sequential(LoRADense(linear(4, 6), 2)))
    on, off = run(with_adapters(single, 0)), run(with_adapters(single, -1))
    assert len(traces) == 1 and not np.allclose(on, off)
    np.testing.assert_array_equal(call(single, x), on)
    stack = trained(nnx.Sequential(LoRADense(linear(4, 6), 2, num_adapters=3)))
    first, second = run(with_adapters(stack, [2, -1])), run(nnx.view(stack, adapter_ids=np.array([2, 0])))
    assert len(traces) == 2 and not np.allclose(first[1], second[1])
    assert_close([first[0], first[1]], [second[0], off[1]])


@pytest.mark.parametrize("kind", [LoRADense, LoRAHead])
def test_dropout_touches_only_the_adapter_and_stops_in_eval(kind):
    """With the identity as `a @ b`, the update is what dropout left of the input."""
    layer = kind(linear(4, 4), 4, dropout=0.25, rngs=nnx.Rngs(0))
    layer.lora_a[...] = layer.lora_b[...] = jnp.eye(4)
    x = np.ones((400, 4), np.float32)

    @nnx.jit
    def update(layer):
        y = layer(x)
        return ((y.materialize() if kind is LoRAHead else y) - layer.base(x))[:, 0]

    first, second = np.asarray(update(layer)), np.asarray(update(layer))
    assert_close(np.unique(first.round(4)), np.array([0, 4 / 3]), 1e-3)
    assert 0.9 < first.mean() < 1.1 and not np.array_equal(first, second)
    layer.eval()
    assert_close(update(layer), np.ones(400))


def test_dropout_without_state_has_new_masks_after_each_step_and_the_same_under_remat():
    layer, x = LoRADense(linear(4, 4), 4, dropout=0.25), np.ones((400, 4), np.float32)
    layer.lora_a[...] = layer.lora_b[...] = jnp.eye(4)

    @jax.jit
    def masks(layer):
        update, pull_back = jax.vjp(jax.checkpoint(lambda x: layer(x) - layer.base(x)), x)
        return update, pull_back(x)[0]

    first, backward = masks(layer)
    assert_close([np.unique(first.round(4)), backward], [np.array([0, 4 / 3]), first], 1e-3)
    layer.lora_b[0, 0] = 1 + 2**-23
    assert 0.95 < first.mean() < 1.05 and 0.3 < np.mean(np.abs(masks(layer)[0] - first) > 1) < 0.45  # 2 p (1 - p)


def test_an_embedding_has_no_dropout_as_in_peft():
    layer = trained(LoRAEmbed(embed(6, 4), 2, dropout=0.9))
    table, a, b = f64(layer.base.embedding, layer.lora_a, layer.lora_b)
    assert_close(call(layer, TOKENS), (table + a @ b)[TOKENS])


@pytest.mark.parametrize("kind", [LoRADense, LoRAHead, LoRAEmbed])
def test_one_adapter_adds_only_its_two_factors(kind):
    base = embed(6, 4) if kind is LoRAEmbed else linear(4, 6)
    _, factors, rest = nnx.split(kind(base, 2, alpha=5, dropout=0.1), nnx.LoRAParam, ...)
    assert len(jax.tree.leaves(factors)) == 2
    assert list(map(id, jax.tree.leaves(rest))) == list(map(id, jax.tree.leaves(nnx.state(base))))


def test_the_scale_of_one_adapter_survives_new_variables():
    layer, other, x = trained(LoRADense(linear(4, 6), 2, alpha=5)), LoRADense(linear(4, 6), 2), normal(1, 3, 4)
    expected = call(layer, x)
    nnx.update(other, nnx.state(layer))
    layer.lora_b = nnx.LoRAParam(layer.lora_b[...])
    assert_close([call(layer, x), call(other, x)], [expected, expected])


def embed_with(look_up, rows=6):
    """An `nnx.Embed` whose own call is `look_up(table, tokens)`."""
    own = type("Own", (nnx.Embed,), {"__call__": lambda self, tokens: look_up(self.embedding[...], tokens)})
    return own(rows, 4, embedding_init=numpy_init, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, tokens: table[tokens] * 3**0.5,
        lambda table, tokens: table[tokens] * (tokens != 0)[..., None] / np.arange(1, 5, dtype=np.float32),
        lambda table, tokens: 2 * jax.nn.one_hot(tokens, len(table)) @ table,
    ],
    ids=["by a number", "by token and feature", "one-hot"],
)
def test_an_embedding_that_scales_its_rows_scales_the_update(look_up):
    model = trained(Holder(embed=LoRAEmbed(embed_with(look_up), 2, alpha=3)))
    table, a, b = f64(model.embed.base.embedding, model.embed.lora_a, model.embed.lora_b)
    expected = look_up(table + 1.5 * a @ b, TOKENS)
    assert_close(call(model.embed, TOKENS), expected)
    merge_lora(model)
    assert_close(call(model.embed, TOKENS), expected)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, tokens: table[tokens + 2],
        lambda table, tokens: table[tokens] + 1,
        lambda table, tokens: jnp.clip(table[tokens], -100, 100),
        lambda table, tokens: table[tokens].sum(axis=1),
    ],
    ids=["offset", "added", "clipped", "pooled"],
)
def test_an_embedding_that_does_more_than_scale_is_refused(look_up):
    with pytest.raises(TypeError, match="Own's own __call__, which does more than scale"):
        LoRAEmbed(embed_with(look_up), 2)


def test_a_scaled_embedding_can_be_adapted_while_it_is_traced():
    layer = nnx.eval_shape(lambda: LoRAEmbed(ScaledEmbed(6, 4, rngs=nnx.Rngs(0)), 2))
    assert layer.lora_a.shape == (6, 2)


@pytest.mark.parametrize("ids", [[[0, 2, -1], [1, 2, 3]], [2, 1]])
def test_an_array_head_keeps_a_diverged_adapter_to_its_own_tokens(ids):
    head, hidden = trained(LoRADense(linear(4, 6), [2, 1, 3], alpha=6, is_head=True)), normal(1, 2, 3, 4)
    each = np.broadcast_to(np.reshape(ids, (2, -1)), (2, 3))
    kernel, bias, a, b = f64(head.base.kernel, head.bias, head.lora_a, head.lora_b)
    updates = np.stack([3 * a[0] @ b[0], np.nan * kernel, 2 * a[2] @ b[2], np.nan * kernel, 0 * kernel])
    head.lora_b[1, 0, 0] = np.nan
    hidden[0, 0, 0] = np.nan  # As if an earlier layer of this token's adapter had diverged.
    expected = np.einsum("btd,btdv->btv", hidden, kernel + updates[each]) + bias
    assert_close(call(head, hidden, adapter_ids=np.array(ids)), expected)
    loss = lambda head, x, ids: jax.nn.logsumexp(head(x, adapter_ids=ids), axis=-1).sum()
    gradients = nnx.jit(nnx.grad(loss, argnums=(ADAPTERS, 1)))(head, hidden, np.array(ids))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


def test_embed_starts_as_its_base_and_follows_each_tokens_adapter():
    base, ids = embed(6, 4), np.array([[0, 1, -1], [1, 1, 0]])
    layer = LoRAEmbed(base, [2, 3], alpha=6)
    np.testing.assert_array_equal(call(layer, TOKENS - 2, adapter_ids=ids), call(base, TOKENS - 2))
    table, a, b = f64(base.embedding, trained(layer).lora_a, layer.lora_b)
    tables = np.stack([table + 3 * a[0] @ b[0], table + 2 * a[1] @ b[1], table])
    assert_close(call(layer, TOKENS, adapter_ids=ids), tables[ids, TOKENS])


def test_token_past_the_vocabulary_never_reads_the_next_adapter():
    layer, tokens = trained(LoRAEmbed(embed(6, 4), [2, 2])), np.array([6, 5])
    rows = call(layer, tokens, adapter_ids=0)
    assert np.isnan(rows[0]).all() and np.isfinite(rows[1]).all()
    with pytest.raises(ValueError, match="Token id 6 is outside the vocabulary of 6"):
        layer(tokens, adapter_ids=0)


@pytest.mark.parametrize(("rank", "ids"), [(2, -1), ([2, 2], [-1, 1])])
def test_a_diverged_embedding_adapter_harms_no_other_token(rank, ids):
    layer = trained(LoRAEmbed(embed(6, 4), rank))
    clean = call(layer, TOKENS, adapter_ids=np.array(ids))
    for factor in (layer.lora_a, layer.lora_b):
        factor[0 if layer.num_adapters else ...] = np.nan
    np.testing.assert_array_equal(call(layer, TOKENS, adapter_ids=np.array(ids)), clean)


def test_a_layout_without_padding_still_moves_rows():
    """The second shard's base tokens lie after the first shard's added ones, though the last token stays last."""
    layer = LoRAEmbed(embed(192, 4), 2, vocab_size=jlogp.VocabLayout(128, 64, num_shards=2))
    rows = call(layer, np.array([63, 64, 128, 191]))
    np.testing.assert_array_equal(rows, np.asarray(layer.base.embedding[...])[[63, 96, 64, 191]])


def test_a_wide_token_id_does_not_wrap_round():
    layer = LoRAEmbed(embed(6, 4), 2)
    with jax.enable_x64():
        assert np.isnan(call(layer, np.array([2**32 + 1, 1 - 2**32]))).all()


def test_a_method_of_the_base_meets_the_adapter():
    class Embedder(nnx.Embed):
        def encode(self, tokens):
            return 2 * self(tokens)

        def rows(self, tokens):
            return self.embedding[tokens]

    layer = trained(LoRAEmbed(Embedder(6, 4, embedding_init=numpy_init, rngs=nnx.Rngs(0)), 2))
    table, a, b = f64(layer.base.embedding, layer.lora_a, layer.lora_b)
    assert_close(layer.encode(TOKENS), 2 * (table + a @ b)[TOKENS])
    with pytest.raises(AttributeError, match="would skip the adapter"):
        layer.rows(TOKENS)


def test_narrow_token_type():
    layer = trained(LoRAEmbed(embed(300, 4), 2))
    np.testing.assert_array_equal(call(layer, np.array([200], np.uint8)), call(layer, np.array([200])))


def test_fused_loss_keeps_the_heads_adapter():
    head = LoRAHead(nnx.Linear(1, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)), 1)
    head.lora_a[...], head.lora_b[...] = jnp.ones((1, 1)), jnp.array([[0.0, 1.0]])
    logprob = nnx.value_and_grad(lambda m: jlogp.token_logprobs(m(jnp.ones(1)), 1), argnums=ADAPTERS)
    value, grads = nnx.jit(logprob)(head)
    assert_close([value, grads["lora_b"][...]], [-0.3133, np.array([[-0.2689, 0.2689]])], 1e-4)


@pytest.mark.parametrize(("tied", "ids"), [(False, [[0, 2, -1], [2, 2, 0]]), (True, [2, -1])])
def test_head_matches_the_plain_formula_in_value_and_gradient(tied, ids):
    base, ids = embed(8, 4) if tied else linear(4, 8), np.array(ids)
    head, hidden = trained(LoRAHead(base, [2, 1, 3], alpha=6, softcap=2.0, vocab_size=6)), normal(1, 2, 3, 4)
    each = np.broadcast_to(ids.reshape(2, -1), TOKENS.shape)

    def plain(head, hidden):
        update = jnp.einsum("btd,btdr,btrv->btv", hidden, head.lora_a[...][each], head.lora_b[...][each])
        z = (head.base.attend if tied else head.base)(hidden) + np.array([3, 6, 2, 0])[each][..., None] * update
        return jnp.take_along_axis(jax.nn.log_softmax(2 * jnp.tanh(z[..., :6] / 2)), TOKENS[..., None], -1).sum()

    def fused(head, hidden):
        return jlogp.token_logprobs(head(hidden, adapter_ids=ids), TOKENS).sum()

    actual, expected = (nnx.jit(nnx.value_and_grad(f, argnums=(ADAPTERS, 1)))(head, hidden) for f in (fused, plain))
    assert_close(actual, expected)
    assert not any(np.asarray(grad)[1].any() for grad in jax.tree.leaves(actual[1][0]))


def test_head_with_a_traced_id_past_the_stack_gives_nan():
    head = LoRAHead(linear(4, 8), 2, num_adapters=3)
    z = jax.jit(lambda ids: head(normal(1, 2, 4), adapter_ids=ids).materialize())(np.array([3, 2]))
    assert np.isnan(z[0]).all() and np.isfinite(z[1]).all()


def test_head_rounds_its_inputs_as_its_base_does():
    base, hidden = linear(4, 8, dtype=jnp.bfloat16), normal(1, 3, 4)
    x, kernel, bias = f64(*(np.asarray(x[...]).astype(jnp.bfloat16) for x in (hidden, base.kernel, base.bias)))
    actual = jax.jit(lambda m: jax.nn.log_softmax(m(hidden).materialize()))(LoRAHead(base, 2))
    assert_close(actual, log_softmax(x @ kernel + bias))


class ScaledEmbed(nnx.Embed):
    def __call__(self, tokens):
        return 2 * super().__call__(tokens)


class ScaledAttend(nnx.Embed):
    def attend(self, query):
        return 2 * super().attend(query)


def quantised_dot(x, kernel, *args, **kwargs):
    return jax.lax.dot_general(x, kernel.round(), *args, **kwargs)


@pytest.mark.parametrize(
    ("make", "can_merge"),
    [
        (lambda: ScaledAttend(6, 4, embedding_init=numpy_init, rngs=nnx.Rngs(0)), False),
        (lambda: linear(4, 6, dot_general=quantised_dot), False),
        (lambda: linear(4, 6, dot_general=lambda *args, **kwargs: jax.lax.dot_general(*args, **kwargs)), True),
    ],
    ids=["own attend", "rounding product", "exact product"],
)
def test_a_head_follows_its_bases_own_product_and_merges_only_if_that_is_exact(make, can_merge):
    base, hidden = make(), normal(1, 2, 3, 4)
    model = trained(Holder(lm_head=LoRAHead(base, 2)))
    a, b = f64(model.lm_head.lora_a, model.lm_head.lora_b)
    z = log_softmax(getattr(base, "attend", base)(hidden) + hidden @ a @ b)
    expected, run = np.take_along_axis(z, TOKENS[..., None], -1)[..., 0], jax.jit(jlogp.token_logprobs)
    assert_close(run(call(model.lm_head, hidden), TOKENS), expected)
    with contextlib.nullcontext() if can_merge else pytest.raises(TypeError, match="cannot be merged"):
        merge_lora(model)
        assert_close(run(call(model.lm_head, hidden), TOKENS), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LoRADense(linear(4, 6), 0), "positive integer"),
        (lambda: LoRADense(linear(4, 6), 2.5), "positive integer"),
        (lambda: LoRADense(linear(4, 6), []), "positive integer"),
        (lambda: LoRADense(linear(4, 6), 2, alpha=np.nan), "finite"),
        (lambda: LoRADense(linear(4, 6), [2, 2], alpha=[1, 2, 3]), "must agree"),
        (lambda: LoRADense(linear(4, 6), 2, num_adapters=0), "must agree"),
        (lambda: LoRADense(linear(4, 6), 2, dropout=1.0), "below 1"),
        (lambda: LoRADense(embed(6, 4), 2), "not Embed"),
        (lambda: LoRADense(GemmaEinsum("ecd,edf->ecf", (2, 4, 3)), 2), "batch axes"),
        (lambda: LoRAEmbed(LoRAEmbed(embed(6, 4), 2), 2), "not LoRAEmbed"),
        (lambda: LoRAEmbed(linear(4, 6), 2), "not Linear"),
        (lambda: LoRAEmbed(embed_with(jnp.take, 64), 2, vocab_size=jlogp.VocabLayout(6, num_shards=1)), "VocabLayout"),
        (lambda: LoRAHead(GemmaEinsum("td,dv->tv", (4, 6)), 2), "not GemmaEinsum"),
        (lambda: LoRADense(jax.tree.map(lambda x: jnp.stack([x] * 2, 1), linear(4, 6)), 2), "scanned axes first"),
        (lambda: LoRAEmbed(embed(6, 4), 2, vocab_size=7), "vocab_size is 7"),
        (lambda: LoRAEmbed(embed(6, 4), 2, vocab_axis="tp")(TOKENS), "vocab_axis is 'tp'"),
        (lambda: LoRADense(linear(4, 6), [2, 2])(np.ones((3, 4))), "none is chosen"),
        (lambda: LoRADense(linear(4, 6), [2, 2])(np.ones((3, 4)), adapter_ids=2), "numbered 0 to 1"),
        (lambda: LoRADense(linear(4, 6), [2, 2])(np.ones((3, 4)), adapter_ids=[0, 1]), r"shape \(2,\)"),
        (lambda: with_adapters(LoRADense(linear(4, 6), 2), False), "must be integers"),
        (lambda: with_adapters(linear(4, 6), -1), "no adapters"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
