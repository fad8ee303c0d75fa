import re

import jax
import numpy as np
import pytest
from hypothesis import given

from jlogp.constrained import TokenTrie
from tests.constrained.toy import EOS, option_lists

PIECES = ["<eos>", "<bos>", " yes", " no", "yes", "no", "Answer", ":", " ", "!"]


def encode(text):
    return [1] + [PIECES.index(piece) for piece in re.findall("|".join(PIECES), text)]


def spelled(trie):
    """Each leaf's tokens and first option, found by walking down from the root."""
    trie = jax.device_get(trie)
    option, depth, first_child, num_children = trie.nodes

    def walk(node, path):
        path = path + trie.tokens[trie.index(node, len(path)) : trie.index(node, depth[node])].tolist()
        assert num_children[node] != 1
        if num_children[node] == 0:
            yield path, option[node]
        for child in range(first_child[node], first_child[node] + num_children[node]):
            yield from walk(child, path)

    return list(walk(0, []))


@given(option_lists)
def test_holds_each_option_once_in_token_order(options):
    trie = TokenTrie.from_sequences(options, eos_id=EOS)
    assert spelled(trie) == [
        ([*option, EOS], options.index(list(option))) for option in sorted(set(map(tuple, options)))
    ]
    firsts = np.asarray(trie.nodes.option)[np.asarray(trie.leaves)[: len(options)]]
    assert firsts.tolist() == [options.index(option) for option in options]


@given(option_lists)
def test_run_lengths_are_the_gaps_between_choices(options):
    def is_choice(prefix):
        return len({(*option, EOS)[len(prefix)] for option in options if option[: len(prefix)] == prefix}) > 1

    choices = [[i for i in range(len(option) + 1) if i == 0 or is_choice(option[:i])] for option in options]
    gaps = sorted({gap for places in choices for gap in np.diff(places)})
    assert list(TokenTrie.from_sequences(options, eos_id=EOS).run_lengths()) == (gaps or [1])


@pytest.mark.parametrize("form", [np.uint8, np.int64, jax.numpy.asarray, iter, lambda rows: map(tuple, rows)])
def test_takes_arrays_and_iterators(form):
    trie = TokenTrie.from_sequences(form([[200, 2], [200, 1]]), eos_id=np.int64(300))
    assert spelled(trie) == [([200, 1, 300], 1), ([200, 2, 300], 0)]


def test_size_is_linear_in_the_tokens_despite_a_wide_root_and_a_long_option():
    options = [[token] for token in range(1, 50_001)] + [[7] * 20_000]
    size = sum(leaf.size for leaf in jax.tree.leaves(TokenTrie.from_sequences(options, eos_id=EOS)))
    assert size < 16 * sum(map(len, options))


def test_strings_are_tokenised_whole_after_the_prefix():
    trie = TokenTrie.from_strings([" yes!", " no", ""], encode, eos_id=EOS, prefix="Answer:")
    assert spelled(trie) == [([EOS], 2), ([2, 9, EOS], 0), ([3, EOS], 1)]


def test_a_start_token_that_encode_adds_is_not_part_of_the_options():
    assert spelled(TokenTrie.from_strings(["yes"], encode, eos_id=EOS)) == [([4, EOS], 0)]


def test_from_strings_refuses_a_token_across_the_boundary():
    with pytest.raises(ValueError, match=r"'Answer: '.*'yes'.*from_prompt"):
        TokenTrie.from_strings(["!", "yes"], encode, eos_id=EOS, prefix="Answer: ")


def test_from_prompt_moves_a_token_across_the_boundary_into_the_trie():
    prompt, trie = TokenTrie.from_prompt("Answer: ", ["!", "yes"], encode, eos_id=EOS)
    assert prompt == encode("Answer:")
    assert [prompt + path[:-1] for path, _ in spelled(trie)] == [encode("Answer: yes"), encode("Answer: !")]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ([], ValueError, "no options"),
        ([[1], [], [2, -1]], ValueError, "Option 2 has token -1"),
        ([[2**32 + 1]], ValueError, "Option 0 has token 4294967297"),
        ([[2**70]], ValueError, "token id outside"),
        ([[1], [EOS, 2]], ValueError, "Option 1 has token 0, which is the end token"),
        ([[1.5]], TypeError, "integer token ids"),
        (["12"], TypeError, "from_strings"),
        ([1, 2], TypeError, "sequence of integer"),
        ([[1], range(1, 70_001)], ValueError, "Option 1 has 70,000 tokens; the limit is 65,535"),
        ([range(1, 60_000)] * 20_000, ValueError, "1,200,000,000 tokens.*limit is 1,073,741,824"),
    ],
)
def test_bad_sequences(options, error, message):
    with pytest.raises(error, match=message):
        TokenTrie.from_sequences(options, eos_id=EOS)


def test_bad_strings_and_end_token():
    with pytest.raises(ValueError, match="no options"):
        TokenTrie.from_prompt("Answer", [], encode, eos_id=EOS)
    with pytest.raises(TypeError, match="one string"):
        TokenTrie.from_strings("yes", encode, eos_id=EOS)
    with pytest.raises(TypeError, match="Option 1 is 2, not a string"):
        TokenTrie.from_strings(["yes", 2], encode, eos_id=EOS)
    for wrap in (lambda ids: {"input_ids": ids}, lambda ids: np.array([ids])):  # as a tokenizer's own call returns
        with pytest.raises(TypeError, match="encode must return a flat list"):
            TokenTrie.from_strings(["yes", "no"], lambda text, wrap=wrap: wrap(encode(text)), eos_id=EOS)
    with pytest.raises(ValueError, match="end token"):
        TokenTrie.from_strings(["yes<eos>"], encode, eos_id=EOS)
    with pytest.raises(ValueError, match="eos_id is -1"):
        TokenTrie.from_sequences([[1]], eos_id=-1)
    with pytest.raises(TypeError, match="eos_id"):
        TokenTrie.from_sequences([[1]], eos_id=None)
