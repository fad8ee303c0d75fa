import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from scipy.stats import chisquare

import jlogp
from jlogp.constrained import TokenTrie, choice, generate, score_options
from tests.constrained.toy import EOS, STATES, Toy, option_lists

pytestmark = pytest.mark.quick_compile

KEY = jax.random.key(0)
OPTIONS = [[5], [5, 6], [5, 6, 7, 8, 9, 1], [5, 6, 7, 8, 9, 2, 2, 2], [3, 3, 3, 1], [3, 3, 3, 2], [], [5, 6]]


def trie_of(options):
    return TokenTrie.from_sequences(options, eos_id=EOS)


def repeat_logits(logits, tokens, valid):
    return logits, logits


def with_fixed_logits(row, options, batch=8, **kwargs):
    logits = jnp.tile(jnp.zeros(12).at[: len(row)].set(jnp.array(row, jnp.float32)), (batch, 1))
    return generate(KEY, repeat_logits, logits, logits, trie_of(options), width=1, **kwargs)


def assert_consistent(result, toy, options, temperature=1.0):
    for row, (tokens, length, index, logprobs) in enumerate(zip(*jax.device_get(result[:4]), strict=True)):
        option = options[index]
        assert (index, length) == (options.index(option), len(option))
        assert tokens.tolist() == option + [EOS] * (len(tokens) - length)
        expected = toy.exact_logprobs(row, options, option, temperature)
        np.testing.assert_allclose(logprobs, np.pad(expected, (0, len(tokens) - length - 1)), rtol=2e-5)


@pytest.mark.parametrize("lazy", [False, True])
@settings(max_examples=40)
@given(options=option_lists)
def test_agrees_with_decoding_a_token_at_a_time(lazy, options):
    toy, trie = Toy.make(lazy=lazy), trie_of(options)
    greedy = generate(KEY, *toy.start(5), trie, temperature=0.0, width=3)
    assert [options[index] for index in greedy.option] == [toy.exact_greedy(row, options) for row in range(5)]
    assert_consistent(greedy, toy, options)
    assert_consistent(generate(KEY, *toy.start(5), trie, temperature=1.7, width=3), toy, options, 1.7)


def test_samples_follow_the_exact_distribution():
    toy, draws = Toy.make(), 10_000
    options = OPTIONS[:-1] + [[4, token] for token in range(1, 12)]
    state = jnp.zeros(draws, jnp.int32)
    result = generate(KEY, toy.step, state, toy.logits(state), trie_of(options), temperature=1.5, width=[4])
    expected = np.exp([sum(toy.exact_logprobs(0, options, option, 1.5)) for option in options]) * draws
    assert chisquare(np.bincount(result.option, minlength=len(options)), expected).pvalue > 1e-3


def test_samples_follow_the_exact_distribution_over_several_chunks_of_children():
    toy, draws, options = Toy.make(vocabulary=60), 20_000, [[token] for token in range(1, 60)]
    state = jnp.zeros(draws, jnp.int32)
    result = generate(KEY, toy.step, state, toy.logits(state), trie_of(options), width=1)
    expected = np.exp(list(toy.exact_choice(0, options, []).values())) * draws
    assert chisquare(np.bincount(result.option, minlength=len(options)), expected).pvalue > 1e-3


def test_a_sample_depends_on_neither_the_width_nor_the_form_of_the_logits_nor_the_size_of_the_trie():
    plain = generate(KEY, *Toy.make().start(64), trie_of(OPTIONS * 100), width=1)
    lazy = generate(KEY, *Toy.make(lazy=True).start(64), trie_of(OPTIONS), width=[2, 7])
    np.testing.assert_array_equal(plain.option, lazy.option)
    assert len(set(plain.option.tolist())) >= 6


@pytest.mark.parametrize("lazy", [False, True])
def test_wide_nodes(lazy):
    toy = Toy.make(vocabulary=5000, lazy=lazy)
    options = [[7, token, last] for token in range(1, 4500) for last in (1, 2)] + [[8, t] for t in range(1, 100)]
    greedy = generate(KEY, *toy.start(6), trie_of(options), temperature=0.0, width=1)
    assert [options[index] for index in greedy.option] == [toy.exact_greedy(row, options) for row in range(6)]
    assert_consistent(generate(KEY, *toy.start(6), trie_of(options), width=1), toy, options)


def test_computes_only_allowed_columns_below_a_wide_root(monkeypatch):
    columns = []

    def counted(method):
        def run(*args, **kwargs):
            result = method(*args, **kwargs)
            if isinstance(args[0], jlogp.LazyLogits):
                jax.debug.callback(lambda: columns.append(result.shape[-1]))
            return result

        return run

    monkeypatch.setattr(choice, "take_logits", counted(choice.take_logits))
    monkeypatch.setattr(jlogp.LazyLogits, "materialize", counted(jlogp.LazyLogits.materialize))
    options = [[token, a, b] for token in range(1, 1000) for a in (1, 2) for b in (1, 2)]
    generate(KEY, *Toy.make(vocabulary=1001, lazy=True).start(2), trie_of(options), width=1)
    jax.effects_barrier()
    assert sorted(columns) == [16, 16, 1001]


def test_reads_forced_runs_as_blocks_and_never_a_forced_ending():
    blocks = []

    def step(logits, tokens, valid):
        jax.debug.callback(lambda t, v: blocks.append(np.where(v, t, -1).tolist()), tokens, valid, ordered=True)
        return logits, logits

    options = [[1, 1, 1, 2, 4, 4, 4, 4, 4, 4, last, 9, 9] for last in (2, 3)] + [[1, 1, 1, 3, 9, 9, 9]]
    logits = jax.nn.one_hot(jnp.array([2, 3]), 12)
    result = generate(KEY, step, logits, logits, trie_of(options), temperature=0, width=[1, 2, 4, 6])
    jax.effects_barrier()
    assert blocks == [[[1, 1, 1, -1]] * 2, [[2, 4, 4, 4, 4, 4], [-1] * 6], [[4], [-1]]]
    assert (result.model_calls, result.option.tolist()) == (3, [0, 2])


@pytest.mark.parametrize(("batch", "expected"), [(1, [1, 8, 16]), (16, [1, 2, 4, 8, 12, 16])])
def test_a_small_batch_compiles_fewer_widths(batch, expected):
    widths, logits = [], jnp.zeros((batch, 12))

    def step(state, tokens, valid):
        widths.append(tokens.shape[1])
        return state, state

    jax.eval_shape(lambda: generate(KEY, step, logits, logits, trie_of(OPTIONS)))
    assert widths == expected


@pytest.mark.parametrize("options", [[[4, 5, 6]], [[]], [[4, 5], [4, 5]], [[1, 2, 3], [2, 3, 4]]])
def test_no_call_without_a_choice_ahead(options):
    assert with_fixed_logits([0], options).model_calls == 0


def test_a_new_trie_temperature_or_weights_do_not_retrace():
    traces = []

    def step(toy, *args):
        traces.append(1)
        return toy.step(*args)

    for seed, options in enumerate([OPTIONS, [[1, 2], [1, 3]], [[9] * 20, [9] * 19]]):
        toy = Toy.make(seed=seed)
        result = generate(
            KEY, jax.tree_util.Partial(step, toy), *toy.start(3)[1:], trie_of(options), temperature=seed + 1.0, width=1
        )
        assert_consistent(result, toy, options, seed + 1.0)
    assert len(traces) == 1


def test_a_closure_compiles_once_and_without_its_weights(caplog):
    toy = Toy.make(vocabulary=13, lazy=True)

    def step(*args):
        return toy.step(*args)

    _, state, logits = toy.start(3)
    with jax.log_compiles():
        results = [generate(KEY, step, state, logits, trie_of(options), width=1) for options in (OPTIONS, [[1], [2]])]
    assert_consistent(results[0], toy, OPTIONS)
    (message,) = (message for message in caplog.messages if message.startswith("Compiling"))
    assert f"float32[{STATES},4]" in message


def test_a_closure_over_traced_weights():
    @jax.jit
    def run(toy):
        return generate(KEY, lambda *args: toy.step(*args), *toy.start(3)[1:], trie_of(OPTIONS), width=1)

    for toy in [Toy.make(seed=1), Toy.make(seed=2)]:
        assert_consistent(run(toy), toy, OPTIONS)


def test_float64():
    with jax.enable_x64():
        toy = jax.tree.map(lambda x: x.astype(jnp.float64), Toy.make(lazy=True))
        result = generate(KEY, *toy.start(1), trie_of(OPTIONS), width=1)
        scores = score_options(*toy.start(1), trie_of(OPTIONS))
    expected = toy.exact_logprobs(0, OPTIONS, OPTIONS[result.option[0]])
    np.testing.assert_allclose(np.asarray(result.logprobs)[0, : len(expected)], expected, rtol=1e-12)
    np.testing.assert_allclose(np.asarray(scores)[0], [toy.exact_score(0, option) for option in OPTIONS], rtol=1e-12)


def test_greedy_gives_a_childs_token_and_not_its_position():
    result = with_fixed_logits(np.eye(12)[9], [[7], [9]], temperature=0.0)
    assert (result.tokens[0, 0], result.option[0]) == (9, 1)


def test_an_option_that_begins_another_may_end_or_go_on():
    result = with_fixed_logits([0], [[5], [5, 6]])
    assert set(result.option.tolist()) == {0, 1}
    np.testing.assert_allclose(result.logprobs[:, :3], [[0, -np.log(2), 0]] * 8, rtol=1e-6)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_an_option_comes_out_of_hopeless_logits_with_a_logprob_that_shows_it(value, temperature):
    result = with_fixed_logits([0, 0, value, value], [[2], [3]], temperature=temperature)
    assert set(result.tokens[:, 0].tolist()) <= {2, 3}
    np.testing.assert_array_equal(result.logprobs[:, 0], value)


def test_one_nan_logit_is_not_hidden():
    assert np.isnan(with_fixed_logits([0, 0, 5, np.nan], [[2], [3]]).logprobs[:, 0]).all()


@pytest.mark.parametrize(
    ("row", "temperature", "logprob"),
    [
        ([0, -np.inf, 0, -np.inf], 1.0, 0),
        ([0, 1e8, 1e8, 1e8], 1.0, -np.log(3)),
        ([0, -20, 0, -20], 1.0, -2 * np.exp(-20)),
        ([0, 1e3, 2e3, -1e3], 1e-37, 0),
        ([0, 0, np.inf, 0], 1.0, 0),
    ],
)
def test_extreme_logits(row, temperature, logprob):
    result = with_fixed_logits(row, [[1], [2], [3]], temperature=temperature)
    np.testing.assert_allclose(result.logprobs[:, 0], logprob, rtol=1e-5)
    assert all(row[token] == max(row[1:]) for token in result.tokens[:, 0])


def test_a_temperature_for_each_row():
    result = with_fixed_logits([0, 0, 1], [[1], [2]], batch=64, temperature=np.repeat([0.0, 100.0], 32))
    assert set(result.option[:32].tolist()) == {1}
    assert set(result.option[32:].tolist()) == {0, 1}


def test_bf16_logits_give_f32_logprobs():
    logits = jnp.array([[0, 0, -7]], jnp.bfloat16)
    result = generate(KEY, repeat_logits, logits, logits, trie_of([[1], [2]]), temperature=0, width=1)
    assert result.logprobs.dtype == jnp.float32
    np.testing.assert_allclose(result.logprobs[0, 0], -np.log1p(np.exp(-7)), rtol=1e-6)


def test_a_vocabulary_layout_maps_tokens_to_columns():
    toy, layout = Toy.make(lazy=True), jlogp.VocabLayout(9, 3, num_shards=2, padded_size=16)
    head = jnp.where(layout.token_ids[:, None] >= 0, toy.head[layout.token_ids], jnp.nan)
    sharded = dataclasses.replace(toy, head=head)
    assert_consistent(generate(KEY, *sharded.start(4), trie_of(OPTIONS), vocab_size=layout, width=1), toy, OPTIONS)


def test_under_jit_and_vmap():
    toy, trie = Toy.make(lazy=True), trie_of(OPTIONS)
    run = jax.jit(jax.vmap(lambda key, toy, trie: generate(key, *toy.start(3), trie, width=[2]), (0, None, None)))
    results = run(jax.random.split(KEY, 2), toy, trie)
    for i in range(2):
        assert_consistent(jax.tree.map(lambda x, i=i: x[i], results), toy, OPTIONS)


@pytest.mark.parametrize("head", ["head_fn", "lora"])
def test_other_kinds_of_head(head):
    toy = Toy.make()
    parts = {
        "head_fn": {"head_fn": lambda x: x @ toy.head.T},
        "lora": {"kernel": toy.head.T / 4, "lora": jlogp.LoRAWeights(jnp.eye(4), toy.head.T, 0.75)},
    }[head]

    def step(*args):
        _, state = toy.step(*args)
        return jlogp.lazy_logits(toy.hidden[state], **parts), state

    assert_consistent(generate(KEY, step, *toy.start(4)[1:], trie_of(OPTIONS), width=[4]), toy, OPTIONS)


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "Manual", "Shards", "Unchecked shards"])
def test_on_a_mesh(mode):
    toy, trie = Toy.make(lazy=True), trie_of(OPTIONS)
    kind = jax.sharding.AxisType.Auto if mode == "Auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("data", "vocab"), (kind, kind))

    def step(head, state, tokens, valid):
        state = jnp.where(valid[:, 0], (state * 7 + tokens[:, 0] + 1) % STATES, state)
        return logits(head, state), state

    def logits(head, state):
        return jlogp.lazy_logits(jax.nn.one_hot(state, STATES) @ toy.hidden, embedding=head)

    def run(head, state):
        model = jax.tree_util.Partial(step, head), state, logits(head, state)
        return generate(KEY, *model, trie, width=1, **axis)[:4], score_options(*model, trie, lanes=2, **axis)

    rows, columns = jax.P("data"), jax.P(None if mode == "Manual" else "vocab")
    axis = {} if mode in ("Manual", "Explicit") else {"vocab_axis": "vocab"}
    with jax.set_mesh(mesh):
        if mode not in ("Auto", "Explicit"):
            run = jax.shard_map(run, in_specs=(columns, rows), out_specs=rows, check_vma=mode != "Unchecked shards")
        result, scores = jax.jit(run)(jax.device_put(toy.head, columns), jax.device_put(np.arange(4), rows))
    assert_consistent(result, toy, OPTIONS)
    np.testing.assert_allclose(np.asarray(scores)[3], [toy.exact_score(3, option) for option in OPTIONS], rtol=1e-5)


def test_an_empty_batch():
    assert with_fixed_logits([0], OPTIONS, batch=0).tokens.shape == (0, 32)


@pytest.mark.parametrize(
    ("options", "kwargs", "message"),
    [
        ([[1], [2, 12]], {}, "token id 12.*vocabulary of 12"),
        ([[1], [10]], {"vocab_size": 10}, "token id 10.*vocabulary of 10"),
        ([[1]], {"vocab_size": 13}, "12 columns"),
        ([[1]], {"temperature": -1.0}, "temperature"),
        ([[1]], {"temperature": np.nan}, "temperature"),
        ([[1]], {"temperature": np.ones(3)}, r"temperature has shape \(3,\)"),
        ([[1]], {"width": 0}, "width"),
    ],
)
def test_bad_arguments(options, kwargs, message):
    with pytest.raises(ValueError, match=message):
        generate(KEY, *Toy.make().start(2), trie_of(options), **kwargs)


def test_logits_for_every_position_are_refused():
    step, state, logits = Toy.make().start(2)
    with pytest.raises(ValueError, match="last token"):
        generate(KEY, step, state, logits[:, None], trie_of(OPTIONS))
    with pytest.raises(ValueError, match=r"step_fn.*\(2, 1, 12\)"):
        generate(KEY, lambda state, *_: (logits[:, None], state), state, logits, trie_of(OPTIONS))


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda z, *_: z, TypeError, r"return \(logits, state\)"),
        (lambda z, *_: (z[:, :5], z), ValueError, "logits for 5 tokens, but the prompt's are for 12"),
        (lambda z, *_: (z, [z]), TypeError, "structure"),
    ],
)
def test_a_step_that_returns_something_else(step, error, message):
    for function in (functools.partial(generate, KEY), score_options):
        with pytest.raises(error, match=message):
            function(step, jnp.zeros((2, 12)), jnp.zeros((2, 12)), trie_of(OPTIONS))


def test_traced_bad_arguments_give_nan():
    run = jax.jit(lambda trie, t: generate(KEY, *Toy.make().start(2), trie, temperature=t, width=1).logprobs)
    assert np.isfinite(run(trie_of([[1], [2, 11]]), 1.0)).all()
    assert np.isnan(run(trie_of([[1], [2, 12]]), 1.0)).all()
    assert np.isnan(run(trie_of([[1], [2, 11]]), -1.0)).all()
