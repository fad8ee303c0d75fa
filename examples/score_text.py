"""Print the log-prob and entropy of each token of a text under a language model.

pip install ".[examples]"  # On a GPU or TPU, add its extra too, as in ".[examples,cuda13]".
python examples/score_text.py "The capital of France is Paris."
"""

import argparse
import math

import jax
import jax.numpy as jnp
import llama

import jlogp


@jax.jit
def score(model: llama.Llama, tokens: jax.Array) -> jlogp.TokenStats:
    """Statistics `[B, T]` of the token after each of `tokens`; 0 at the last, which has none."""
    return jlogp.token_stats(model(tokens), jlogp.next_token_labels(tokens))


def show(text: str, name: str, dtype: str) -> None:
    tokenizer = llama.Tokenizer(name)
    tokens = tokenizer.encode(text, add_special_tokens=True)
    if len(tokens) < 2:
        raise ValueError("The text needs at least two tokens: the first is only context.")
    model = llama.load_model(name, dtype)
    model.config.check_length(len(tokens))
    stats = jax.device_get(score(model, jnp.array([tokens])))

    print(f"{'log-prob':>9} {'entropy':>8}  token")
    print(f"{'':18}  {tokenizer.decode(tokens[:1])!r}")
    for token, logprob, entropy in zip(tokens[1:], stats.logprobs[0], stats.entropy[0], strict=False):
        print(f"{logprob:9.4f} {entropy:8.4f}  {tokenizer.decode([token])!r}")
    total, count = stats.logprobs.sum(), len(tokens) - 1
    print(f"{count} tokens scored: log-prob {total:.4f}, perplexity {math.exp(-total / count):.2f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face repository or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args(argv)
    try:
        show(args.text, args.model, args.dtype)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
