"""Check the example decoder, token_stats and constrained decoding against transformers in f32.

Needs `pip install ".[examples]" torch transformers`. Exits with status 1 if a log-prob is off by more than 1e-3 or a
choice differs.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import llama
import numpy as np
import torch
import transformers
from score_text import score

from jlogp.constrained import TokenTrie, generate, score_options

TOLERANCE = 1e-3
PARAGRAPH = (
    "The lighthouse stood on a spit of rock three miles from the harbour, and for forty years its keeper rowed out "
    "every Monday with oil, flour and a newspaper. In 1931 the lamp was wired for electricity. He kept the boat all "
    "the same, painted it each spring, and told anyone who asked that the sea had not been consulted. When a storm "
    "cut the cable in the winter of 1947, he was 78 years old; the light was dark for less than an hour."
)
COUNTRIES = ["France", "Italy", "Mexico", "India", "the United States", "Argentina", "Costa Rica", "El Salvador"]
CITIES = ["Paris", "Paris, Texas", "Rome", "Mexico", "Mexico City", "New Delhi", "New York", "New York City"]
CITIES += ["Washington", "Washington, D.C.", "Buenos Aires", "San José", "San Salvador", "San Francisco"]


def their_logprobs(theirs: torch.nn.Module, tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The log-prob and entropy of every token after the first."""
    distribution = torch.distributions.Categorical(logits=theirs(torch.tensor([tokens])).logits[0, :-1].double())
    return distribution.log_prob(torch.tensor(tokens[1:])).numpy(), distribution.entropy().numpy()


def their_greedy(theirs: torch.nn.Module, prompt: list[int], options: list[list[int]], eos_id: int) -> list[int]:
    def allowed(_: int, tokens: torch.Tensor) -> list[int]:
        so_far = tokens[len(prompt) :].tolist()
        return [option[len(so_far)] for option in options if option[: len(so_far)] == so_far]

    tokens = torch.tensor([prompt])
    output = theirs.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=max(map(len, options)),
        eos_token_id=eos_id,
        prefix_allowed_tokens_fn=allowed,
    )
    return output[0, len(prompt) :].tolist()


def check_paragraph(ours: llama.Llama, theirs: torch.nn.Module, tokens: list[int]) -> bool:
    stats = score(ours, jnp.array([tokens]))
    logprobs, entropy = their_logprobs(theirs, tokens)
    errors = np.abs(stats.logprobs[0, :-1] - logprobs).max(), np.abs(stats.entropy[0, :-1] - entropy).max()
    print(f"{len(tokens)} tokens: largest difference {errors[0]:.1e} in log-prob, {errors[1]:.1e} in entropy")
    return np.max(errors) <= TOLERANCE


def check_options(ours: llama.Llama, theirs: torch.nn.Module, tokenizer: llama.Tokenizer) -> bool:
    questions = [f"What is the capital of {country}?" for country in COUNTRIES]
    prompts = [tokenizer.encode(tokenizer.chat(question) + "The capital is") for question in questions]
    options = [[*tokenizer.encode(f" {city}"), tokenizer.eos_id] for city in CITIES]
    trie = TokenTrie.from_sequences([option[:-1] for option in options], eos_id=tokenizer.eos_id)
    tokens, valid = llama.left_pad(prompts)
    cache = ours.new_cache(len(prompts), tokens.shape[1] + trie.max_length)
    logits, cache = jax.jit(llama.Llama.step)(ours, cache, tokens, valid)

    chosen = generate(jax.random.key(0), ours.step, cache, logits, trie, temperature=0).option
    expected = [their_greedy(theirs, prompt, options, tokenizer.eos_id) for prompt in prompts]
    same = sum(options[index] == option for index, option in zip(chosen, expected, strict=True))
    print(f"greedy choice: the same for {same} of {len(prompts)} prompts:", [CITIES[index] for index in chosen])

    scores = score_options(ours.extend, cache, logits, trie)
    totals = [their_logprobs(theirs, prompts[0] + option)[0][-len(option) :].sum() for option in options]
    error = np.abs(scores[0] - np.array(totals)).max()
    print(f"score_options: largest difference {error:.1e} over {len(options)} options")
    return same == len(prompts) and error <= TOLERANCE


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face repository or a folder")
    name = parser.parse_args().model
    ours, tokenizer = llama.load_model(name), llama.Tokenizer(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer.encode(PARAGRAPH, add_special_tokens=True)
    same_tokens = tokens == transformers.AutoTokenizer.from_pretrained(name).encode(PARAGRAPH)
    print("tokens:", "the same" if same_tokens else "different")
    passed = [same_tokens, check_paragraph(ours, theirs, tokens), check_options(ours, theirs, tokenizer)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
