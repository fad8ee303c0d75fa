import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jlogp
from jlogp.constrained import TokenTrie, generate, score_options
from jlogp.constrained.schedule import cheapest, plan
from tests.constrained.toy import EOS, Toy, option_lists

pytestmark = pytest.mark.quick_compile

OPTIONS = [[5, 1], [5, 1, 9], [5, 2, 2, 2], [5, 1], [5, 10, 11], [5]]


def assert_exact(scores, toy, options):
    expected = [[toy.exact_score(row, option) for option in options] for row in range(len(scores))]
    np.testing.assert_allclose(scores, expected, rtol=2e-6)


@settings(max_examples=25)
@given(option_lists)
def test_equals_scoring_each_option_alone(options):
    toy = Toy.make()
    assert_exact(score_options(*toy.start(3), TokenTrie.from_sequences(options, eos_id=EOS), lanes=2), toy, options)


@settings(max_examples=4)
@given(option_lists)
def test_a_step_with_logits_for_every_token_gives_the_same(options):
    toy, options = Toy.make(), [[*option, 4, 5, 6] for option in options] + [[]]
    assert_exact(
        score_options(toy.extend, *toy.start(2)[1:], TokenTrie.from_sequences(options, eos_id=EOS)), toy, options
    )


@given(option_lists, st.integers(1, 5), st.integers(1, 4))
def test_reads_every_prefix_exactly_once(options, lanes, width):
    trie = TokenTrie.from_sequences(options, eos_id=EOS)
    schedule, _ = plan(trie, lanes, width)
    spellers = np.asarray(trie.nodes.option)[schedule.node]
    blocks = zip(spellers.flat, schedule.start.flat, schedule.stop.flat, strict=True)
    read = [tuple(options[index][: i + 1]) for index, start, stop in blocks for i in range(start, stop)]
    assert sorted(read) == sorted({tuple(option[: i + 1]) for option in options for i in range(len(option))})


def test_fits_the_blocks_to_the_runs():
    template = TokenTrie.from_sequences([[1] * 5 + [a] * 5 + [b] * 5 for a in (2, 3) for b in (2, 3)], eos_id=EOS)
    assert cheapest(template, [1, 2, 32], range(1, 17), overhead=20) == (2, 5)
    assert cheapest(TokenTrie.from_sequences(np.arange(1, 999)[:, None], eos_id=EOS), [1, 32], [1, 8], 20) == (32, 1)


def test_saved_states_do_not_grow_with_the_number_of_options():
    options = np.random.default_rng(0).integers(1, 30, (5000, 4))
    assert plan(TokenTrie.from_sequences(options, eos_id=EOS), lanes=8, width=1)[1] <= 8 * 4


def test_lazy_logits_with_wide_nodes():
    toy = Toy.make(vocabulary=100, lazy=True)
    options = [[token] for token in range(1, 100)] + [[7, token, 3] for token in range(1, 100)]
    assert_exact(score_options(*toy.start(2), TokenTrie.from_sequences(options, eos_id=EOS)), toy, options)


def test_lazy_logits_in_a_vocabulary_layout_under_jit():
    toy, layout = Toy.make(lazy=True), jlogp.VocabLayout(9, 3, num_shards=2, padded_size=16)
    head = jnp.where(layout.token_ids[:, None] >= 0, toy.head[layout.token_ids], 100.0)
    trie = TokenTrie.from_sequences(OPTIONS, eos_id=EOS)
    run = jax.jit(lambda toy: score_options(toy.extend, *toy.start(2)[1:], trie, vocab_size=layout))
    assert_exact(run(dataclasses.replace(toy, head=head)), toy, OPTIONS)


def test_lanes_share_weights_that_travel_in_the_state():
    toy, trie = Toy.make(), TokenTrie.from_sequences(OPTIONS, eos_id=EOS)

    def step(state, tokens, valid):
        logits, history = toy.step(state["history"], tokens, valid)
        return logits + state["weights"][tokens], state | {"history": history}

    _, history, logits = toy.start(2)
    state = {"history": history, "weights": jnp.zeros(2**20)}
    compiled = jax.jit(lambda state: score_options(step, state, logits, trie)).lower(state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * state["weights"].nbytes
    assert_exact(compiled(state), toy, OPTIONS)


def test_a_step_that_updates_its_state_in_place():
    toy, trie = Toy.make(), TokenTrie.from_sequences(OPTIONS, eos_id=EOS)

    def step(state, tokens, valid):
        logits, state["history"] = toy.step(state["history"], tokens, valid)
        return logits, state

    _, history, logits = toy.start(2)
    assert_exact(score_options(step, {"history": history}, logits, trie), toy, OPTIONS)


def test_finds_the_likeliest_option_where_greedy_does_not():
    # The first token is 1 more often than 2, but after 1 the model would rather go on than end.
    table = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.1, 0.9, 0.0], [1.0, 0.0, 0.0]]))
    model = (lambda state, tokens, valid: (table[tokens[:, 0]], state), (), table[:1])
    trie = TokenTrie.from_sequences([[1], [2], [2, 1]], eos_id=EOS)
    assert generate(jax.random.key(0), *model, trie, temperature=0, width=1).option == 0
    np.testing.assert_allclose(np.exp(score_options(*model, trie)), [[0.06, 0.4, 0.0]], rtol=1e-6)


def test_bad_arguments():
    model, trie = Toy.make().start(2), TokenTrie.from_sequences(OPTIONS, eos_id=EOS)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        score_options(*model, TokenTrie.from_sequences([[1]], eos_id=12))
    with pytest.raises(ValueError, match="lanes"):
        score_options(*model, trie, lanes=0)
    with pytest.raises(TypeError, match="close over the trie"):
        jax.jit(lambda trie: score_options(*model, trie))(trie)
