"""Train a bigram model with optax under `pmap`: first with the batch split over devices, then the vocabulary.

    pip install . optax
    python examples/pmap_train.py

Uses the accelerators that are there, or else 4 CPU devices. Both runs do the same arithmetic, so their losses agree.
"""

import jax
import numpy as np
import optax

import jlogp

VOCAB, WIDTH, BATCH, STEPS = 512, 32, 1024, 60
OPTIMISER = optax.adam(0.05)


def loss(params, tokens, labels, vocab_axis):
    logits = jlogp.lazy_logits(params["inputs"][tokens], embedding=params["head"])
    return -jlogp.token_logprobs(logits, labels, vocab_axis=vocab_axis, vocab_grad="whole").mean()


def update(params, state, grads):
    updates, state = OPTIMISER.update(grads, state)
    return optax.apply_updates(params, updates), state


def data_parallel_step(params, state, tokens, labels):
    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(params, tokens, labels, None), "devices")
    return value, *update(params, state, grads)


def vocab_parallel_step(params, state, tokens, labels):
    # No pmean: the head's gradient is this device's slice of it, and the other is already whole.
    value, grads = jax.value_and_grad(loss)(params, tokens, labels, "devices")
    return value, *update(params, state, grads)


def split(x):
    return x.reshape(jax.local_device_count(), -1, *x.shape[1:])


def copied(x):
    return np.stack([x] * jax.local_device_count())


def train(step, place_head, place_batch) -> list[float]:
    rng = np.random.default_rng(0)
    inputs, head = rng.normal(0, 0.1, (2, VOCAB, WIDTH)).astype(np.float32)
    params = {"inputs": copied(inputs), "head": place_head(head)}
    step, state, losses = jax.pmap(step, "devices"), jax.pmap(OPTIMISER.init)(params), []
    for _ in range(STEPS):
        tokens = rng.integers(VOCAB, size=BATCH)
        value, params, state = step(params, state, place_batch(tokens), place_batch((7 * tokens + 1) % VOCAB))
        losses.append(np.asarray(value)[0])
    return losses


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)  # Counts only where there is no accelerator.
    by_data, by_vocab = train(data_parallel_step, copied, split), train(vocab_parallel_step, split, copied)
    print(f"{jax.local_device_count()} x {jax.devices()[0].device_kind}\nstep  data-parallel  vocabulary-parallel")
    for i in range(0, STEPS, 10):
        print(f"{i:4}  {by_data[i]:13.4f}  {by_vocab[i]:19.4f}")


if __name__ == "__main__":
    main()
