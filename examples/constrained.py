"""Make a chat model answer a question with one of the given options, and optionally rank them all.

pip install ".[examples]"  # On a GPU or TPU, add its extra too, as in ".[examples,cuda13]".
python examples/constrained.py "What is the capital of France?" London Paris "Paris, Texas" Rome --rank 4
python examples/constrained.py "Which city has the Colosseum?" --options-file cities.txt
"""

import argparse
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import llama
import numpy as np
import webencodings

from jlogp.constrained import TokenTrie, generate, score_options


def read_options(path: Path, encoding: str = "utf-8") -> list[str]:
    """One option a line, without blank lines or the space around each. A byte-order mark overrides `encoding`."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), encoding, errors="strict")
    except (UnicodeDecodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be read as {encoding} ({error}). Name its --encoding, as in cp1252.") from None
    if control := re.search(r"[\0-\x08\x0e-\x1f]", text):
        raise ValueError(f"{path} holds {control[0]!r}, so it is not {encoding} text. Name its --encoding.")
    return [line.strip() for line in text.splitlines() if line.strip()]


def answer(args: argparse.Namespace) -> None:
    options = args.options + (read_options(args.options_file, args.encoding) if args.options_file else [])
    options = list(dict.fromkeys(options))
    tokenizer = llama.Tokenizer(args.model)
    prompt, trie = TokenTrie.from_prompt(
        tokenizer.chat(args.question) + args.prefix, options, tokenizer.encode, eos_id=tokenizer.eos_id
    )

    model = llama.load_model(args.model, args.dtype)
    model.config.check_length(len(prompt) + int(trie.nodes.depth.max()))
    cache = model.new_cache(batch=1, capacity=len(prompt) + trie.max_length)
    logits, cache = jax.jit(llama.Llama.step)(model, cache, jnp.array([prompt]))

    # One answer does not repay compiling the model for several block widths.
    key = jax.random.key(args.seed)
    result = generate(key, model.step, cache, logits, trie, temperature=args.temperature, width=[8])
    print(f"{args.prefix}{options[result.option[0]]}")
    print(f"(tokens: {result.lengths[0]}; model calls after the prompt: {result.model_calls})")
    if args.rank > 0:
        scores = np.asarray(score_options(model.extend, cache, logits, trie)[0])
        shares = np.asarray(jax.nn.softmax(scores))
        print(f"\n{'log-prob':>9} {'share':>7}  option")
        for index in np.argsort(-scores)[: args.rank]:
            print(f"{scores[index]:9.3f} {shares[index]:7.1%}  {options[index]}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("options", nargs="*", default=[])
    parser.add_argument("--options-file", type=Path, help="a text file with one option a line")
    parser.add_argument("--encoding", default="utf-8", help="of the options file, if it has no byte-order mark")
    parser.add_argument("--prefix", default="", help="text that the answer begins with")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="score every option and list the best N")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a Hugging Face repository or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    try:
        answer(parser.parse_intermixed_args(argv))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
