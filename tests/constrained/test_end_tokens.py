import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from scipy.special import log_softmax, logsumexp
from scipy.stats import chisquare

from jlogp.constrained import TokenTrie, generate, score_options
from tests.constrained.toy import Toy, option_lists

pytestmark = pytest.mark.quick_compile

KEY, ENDS = jax.random.key(0), [7, 0, 11]


def exact_logprobs(toy, row, options, option, temperature):
    """Of each token of `option` and then of ending, when every end token is allowed wherever an option ends."""
    for i in range(len(option) + 1):
        follow = [other[i : i + 1] or ENDS for other in options if other[:i] == option[:i]]
        allowed = sorted({token for tokens in follow for token in tokens})
        logprobs = log_softmax(toy.exact_logits(row, option[:i])[allowed] / temperature)
        yield logsumexp(logprobs[np.isin(allowed, option[i : i + 1] or ENDS)])


@settings(max_examples=15)
@given(option_lists)
def test_generated_logprobs_count_every_end_token(options):
    toy, trie = Toy.make(lazy=True), TokenTrie.from_sequences(options, eos_id=[*ENDS, 0])
    result = jax.device_get(generate(KEY, *toy.start(4), trie, temperature=[0, 0.5, 1, 2], width=1))
    for row, temperature in enumerate([1, 0.5, 1, 2]):
        option = options[result.option[row]]
        expected = list(exact_logprobs(toy, row, options, option, temperature))
        np.testing.assert_allclose(result.logprobs[row, : len(expected)], expected, rtol=2e-5, atol=1e-12)
        assert result.tokens[row].tolist() == option + ENDS[:1] * (32 - len(option))


def test_scores_count_every_end_token():
    toy, options = Toy.make(lazy=True), [[], [1, 2, 3], [1, 2], [2]]

    def exact(row, option):
        logprobs = [log_softmax(toy.exact_logits(row, option[:i])) for i in range(len(option) + 1)]
        return sum(logprobs[i][token] for i, token in enumerate(option)) + logsumexp(logprobs[-1][ENDS])

    scores = score_options(toy.extend, *toy.start(2)[1:], TokenTrie.from_sequences(options, eos_id=ENDS))
    np.testing.assert_allclose(scores, [[exact(row, option) for option in options] for row in range(2)], rtol=2e-6)


def test_ending_is_drawn_with_its_total_probability_but_is_greedy_only_for_one_token():
    # The first end token is banned and falls in the second chunk of children.
    probabilities, draws = np.array([3, 4] + [1] * 18 + [0, 3]) / 28, 5000
    logits = jnp.tile(jnp.log(probabilities), (draws + 1, 1))
    trie = TokenTrie.from_sequences([[], *[[token] for token in range(1, 20)]], eos_id=[20, 0, 21])
    temperature = np.arange(draws + 1).clip(0, 1)
    result = generate(KEY, lambda z, *_: (z, z), logits, logits, trie, temperature=temperature, width=1)
    expected = np.array([6, 4] + [1] * 18) / 28
    assert result.option[0] == 1
    assert chisquare(np.bincount(result.option[1:]), expected * draws).pvalue > 1e-3
    np.testing.assert_allclose(result.logprobs[:, 0], np.log(expected)[result.option], rtol=1e-5)


@pytest.mark.parametrize(
    ("eos_id", "message"), [([], "empty"), ([0, -1], "run from 0"), ([0, 2], "has token 2"), ([0, 12], "token id 12")]
)
def test_bad_end_tokens(eos_id, message):
    with pytest.raises(ValueError, match=message):
        generate(KEY, *Toy.make().start(1), TokenTrie.from_sequences([[1, 2]], eos_id=eos_id))
