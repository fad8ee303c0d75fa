"""Bad input raises where it is known, and gives NaN for that token alone where it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jlogp
from jlogp import LoRAWeights, VocabLayout, lazy_logits, token_logprobs

Z, H, W, Y = np.zeros((2, 3, 5)), np.zeros((2, 3, 4)), np.zeros((4, 5)), np.zeros((2, 3), int)
A, B = np.zeros((2, 4, 1)), np.zeros((2, 1, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lazy_logits(H), ValueError, "exactly one.*none"),
        (lambda: lazy_logits(H, kernel=W, embedding=W.T), ValueError, "kernel and embedding"),
        (lambda: lazy_logits(H, kernel=W.T), ValueError, r"kernel has shape \(5, 4\).*\(2, 3, 4\).*as embedding="),
        (lambda: lazy_logits(H, embedding=W), ValueError, "as kernel="),
        (lambda: lazy_logits(H, kernel=W.astype(np.int8)), TypeError, "kernel must be bfloat16"),
        (lambda: lazy_logits(H, kernel=W, bias=np.zeros(4)), ValueError, r"bias has shape \(4,\).*\(5,\)"),
        (lambda: lazy_logits(H, kernel=W, softcap=0), ValueError, "softcap must be positive"),
        (lambda: lazy_logits(H, head_fn=lambda x: x.sum()), ValueError, "head_fn's result"),
        (lambda: lazy_logits(H, kernel=W, lora=LoRAWeights(A[0], B[0].T)), ValueError, "lora.b has shape"),
        (lambda: lazy_logits(H, kernel=W, lora=LoRAWeights(A, B)), ValueError, "adapter_ids must choose"),
        (
            lambda: token_logprobs(lazy_logits(H, kernel=W, lora=LoRAWeights(A, B, 1, [0, 2])), Y),
            ValueError,
            "adapter_ids must be less than 2",
        ),
        (lambda: jax.vmap(lambda h: lazy_logits(h, kernel=W))(H).materialize(), ValueError, "cannot be stacked"),
        (lambda: jax.hessian(token_logprobs)(Z[0, 0], 0), TypeError, "first derivatives only"),
        (
            lambda: jax.grad(lambda z: jax.jit(jax.grad(token_logprobs))(z, 0)[0])(Z[0, 0]),
            TypeError,
            "first derivatives only",
        ),
        (
            lambda: jax.jvp(jax.vjp(lambda z: token_logprobs(z, 0), Z[0, 0])[1], (0.0,), (1.0,)),
            TypeError,
            "first derivatives only",
        ),
        (lambda: token_logprobs(Z, Y[:, 1:]), ValueError, r"labels has shape \(2, 2\).*\(2, 3, 5\).*next_token_labels"),
        (lambda: token_logprobs(Z, Y + 0.0), TypeError, "labels must be integers"),
        (lambda: token_logprobs(Z, Y + 5), ValueError, "labels must be less than.*5, but holds 5"),
        (lambda: token_logprobs(Z, Y + 2**32), ValueError, "labels must be less than"),
        (lambda: token_logprobs(Z, Y + 4, vocab_size=4), ValueError, "labels must be less than"),
        (lambda: jax.jit(lambda z: token_logprobs(z, Y + 5))(Z), ValueError, "labels must be less than"),
        (lambda: token_logprobs(Z, Y, support=Y[..., None] + 5), ValueError, "support must be less than"),
        (lambda: token_logprobs(Z, Y, mask=np.ones(3)), ValueError, r"mask has shape \(3,\).*\(2, 3\)"),
        (lambda: token_logprobs(Z, Y, temperature=np.ones(3)), ValueError, r"temperature has shape \(3,\)"),
        (lambda: token_logprobs(Z, Y, temperature=[1, -1]), ValueError, "temperature must be positive"),
        (lambda: token_logprobs(Z, Y, vocab_size=6), ValueError, "vocab_size is 6.*5 columns"),
        (lambda: token_logprobs(Z, Y, vocab_size=VocabLayout(4, num_shards=1)), ValueError, "have 5 columns"),
        (lambda: token_logprobs(Z, Y, implementation="triton"), ValueError, "implementation must be"),
        (lambda: token_logprobs(Z, Y, temp=2), TypeError, "'temp'.*temperature"),
        (lambda: VocabLayout(4, 2, num_shards=2, padded_size=7), ValueError, r"multiple of num_shards \(2\)"),
    ],
)
def test_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_ignored_tokens_may_hold_anything():
    logprobs = token_logprobs(Z[0], [99, 0, -1], mask=[0, 1, 1], temperature=[0, 1, np.nan])
    np.testing.assert_allclose(logprobs, [0, -np.log(5), 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda y: token_logprobs(Z[0], y), [0, 5, 4]),
        (lambda y: token_logprobs(lazy_logits(H[0], kernel=W), y, vocab_size=4), [0, 4, 3]),
        (lambda y: token_logprobs(Z[0], y), np.uint32([0, 2**32 - 1, 4])),
        (lambda y: token_logprobs(Z[0], y, support=Y[0, :, None]), [0, 5, 0]),
        (lambda t: token_logprobs(Z[0], Y[0], temperature=t), [1, 0, 2]),
        (lambda i: token_logprobs(lazy_logits(H[0], kernel=W, lora=LoRAWeights(A, B, 1, i)), Y[0]), [-1, 2, 1]),
        (lambda i: jlogp.gather_logprobs(Z[0], i[:, None])[:, 0], [-1, 5, 1]),
    ],
)
def test_traced_bad_value_is_nan_for_that_token(fn, values):
    assert np.isnan(jax.jit(fn)(jnp.asarray(values))).tolist() == [False, True, False]


def test_a_label_outside_the_support_is_impossible():
    assert token_logprobs(Z[0, 0], 1, support=[0, 2]) == -np.inf
