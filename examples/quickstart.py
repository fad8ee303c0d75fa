"""jlogp beside the plain formula, on a made-up RL batch: the same numbers, in less time and memory."""

import argparse
import timeit

import jax
import jax.numpy as jnp
import numpy as np

import jlogp


def plain_logprobs(hidden, table, labels, mask):
    logits = jnp.einsum("btd,vd->btv", hidden, table, preferred_element_type=jnp.float32)
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]
    return jnp.where(mask, logprobs, 0)


def jlogp_logprobs(hidden, table, labels, mask):
    logits = jlogp.lazy_logits(hidden, embedding=table)
    return jlogp.token_logprobs(logits, labels, mask=mask)


def make_batch(length, width, vocab, sequences=4):
    rng = np.random.default_rng(0)
    hidden = jnp.asarray(rng.standard_normal((sequences, length, width), np.float32), jnp.bfloat16)
    table = jnp.asarray(rng.standard_normal((vocab, width), np.float32) * 3 / width**0.5, jnp.bfloat16)
    labels = jnp.asarray(rng.integers(vocab, size=(sequences, length)))
    is_completion = jnp.broadcast_to(jnp.arange(length) >= length // 2, labels.shape)  # the first half is the prompt
    return hidden, table, labels, is_completion


def measure(name, logprobs_fn, batch):
    """Print the cost of the log-probs and the gradient of their sum in the hidden states, and return both."""

    def total(*batch):
        logprobs = logprobs_fn(*batch)
        return logprobs.sum(), logprobs

    step = jax.jit(jax.grad(total, has_aux=True)).lower(*batch).compile()
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(step(*batch)), number=1, repeat=4))
    print(f"{name:<6} {seconds * 1e3:8.0f} ms {step.memory_analysis().temp_size_in_bytes / 2**20:8.0f} MiB of scratch")
    gradient, logprobs = step(*batch)
    return np.asarray(logprobs), np.asarray(gradient, np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=256, help="tokens in each of the 4 sequences")
    parser.add_argument("--width", type=int, default=576)
    parser.add_argument("--vocab", type=int, default=49_152)
    flags = parser.parse_args(argv)
    batch = make_batch(flags.length, flags.width, flags.vocab)

    print(f"Log-probs and their gradient: {4 * flags.length} tokens, half of them prompt; V {flags.vocab:,}; bf16")
    expected, expected_gradient = measure("plain", plain_logprobs, batch)
    logprobs, gradient = measure("jlogp", jlogp_logprobs, batch)
    logprob_error = np.abs(logprobs - expected).max()
    gradient_error = np.linalg.norm(gradient - expected_gradient) / np.linalg.norm(expected_gradient)
    print(f"Log-probs differ by at most {logprob_error:.1e}, and the bf16 gradients by {gradient_error:.2%}.")
    return logprob_error, gradient_error


if __name__ == "__main__":
    main()
