"""The example decoder and the scripts that use it, on a tiny checkpoint in a folder."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from scipy.special import expit, log_softmax, softmax

from examples import llama
from jlogp.constrained import TokenTrie, generate, score_options

pytestmark = pytest.mark.quick_compile

EXAMPLES = Path(llama.__file__).parent
WORDS = ["<end>", "<user>", "<model>", "<unknown>", "the", "cat", "sat", "down", "New", "York", "José"]
CONFIG = dataclasses.asdict(llama.TINY) | {"model_type": "llama", "max_position_embeddings": 24, "rope_theta": 50.0}
TOKENS = np.random.default_rng(0).integers(0, 96, 9)
step = jax.jit(llama.Llama.step)


def random_weights(tied=True, bias=False):
    shapes = {"model.embed_tokens": (96, 32), "model.norm": (32,)} | ({} if tied else {"lm_head": (96, 32)})
    layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,), "mlp.down_proj": (32, 48)}
    layer |= {f"self_attn.{name}_proj": (32 if name in "qo" else 16, 32) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (48, 32) for name in ["gate", "up"]}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items() if bias and "proj" in name}
    shapes, rng = {f"{name}.weight": shape for name, shape in shapes.items()} | biases, np.random.default_rng(0)
    return {name: rng.normal("norm" in name, 0.3, shape).astype(jnp.bfloat16) for name, shape in shapes.items()}


def exact_logprobs(weights, tokens):
    """The next token's log-probs `[T, V]`, in float64 and a head at a time."""
    w = {name: value.astype(np.float64) for name, value in weights.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None] * 50.0 ** -(np.arange(4) / 4))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def attend(q, k, v):
        q, k = ((x[:, :4] + 1j * x[:, 4:]) * turns for x in (q, k))
        return softmax(np.where(np.tri(len(tokens)), (q @ k.conj().T).real / 8**0.5, -np.inf), axis=1) @ v

    x = w["model.embed_tokens.weight"][np.asarray(tokens)]
    for layer in ["model.layers.0.", "model.layers.1."]:
        h = norm(x, layer + "input_layernorm")
        q, k, v = (linear(h, f"{layer}self_attn.{name}_proj").reshape(len(x), -1, 8) for name in "qkv")
        heads = [attend(q[:, i], k[:, i // 2], v[:, i // 2]) for i in range(4)]
        x = x + linear(np.hstack(heads), layer + "self_attn.o_proj")
        h = norm(x, layer + "post_attention_layernorm")
        gate = linear(h, layer + "mlp.gate_proj")
        x = x + linear(gate * expit(gate) * linear(h, layer + "mlp.up_proj"), layer + "mlp.down_proj")
    return log_softmax(norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T, axis=1)


def save(folder, weights, **config):
    names = list(weights)
    for shard in range(2):
        part = {name: weights[name] for name in names[shard::2]}
        safetensors.numpy.save_file(part, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    words = {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<unknown>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    template = "<user> {{ messages[0].content }} {{ eos_token }} <model> "
    settings = {"eos_token": {"content": "<end>"}, "chat_template": template}
    for name, content in {"config": CONFIG | config, "tokenizer": tokenizer, "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


WEIGHTS = random_weights()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), WEIGHTS)


@pytest.fixture(scope="module")
def model(folder):
    return llama.load_model(folder)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama", llama)
    return lambda name: runpy.run_path(str(EXAMPLES / name))


def assert_logits(logits, expected, tolerance=5e-5):
    np.testing.assert_allclose(log_softmax(np.asarray(logits, np.float64), axis=-1), expected, atol=tolerance)


def test_an_untied_model_with_biases(tmp_path):
    weights = random_weights(tied=False, bias=True)
    model = llama.load_model(save(tmp_path, weights, tie_word_embeddings=False, attention_bias=True, mlp_bias=True))
    assert_logits(jax.jit(llama.Llama.__call__)(model, TOKENS[None]).materialize()[0], exact_logprobs(weights, TOKENS))


def test_packed_segments_see_only_themselves(model):
    segments = np.array([[0, 1, 1, 1, 2, 2, 2, 2, 0]])
    logits = jax.jit(llama.Llama.__call__)(model, np.where(segments, TOKENS, 999), segments).materialize()[0]
    assert np.isfinite(logits).all()
    for span in [slice(1, 4), slice(4, 8)]:
        assert_logits(logits[span], exact_logprobs(WEIGHTS, TOKENS[span]))


def test_ragged_blocks_through_the_cache_until_it_is_full(model):
    cache, read, expected = model.new_cache(3, capacity=8), np.zeros(3, int), exact_logprobs(WEIGHTS, TOKENS)
    for valid in np.array(
        [[[1, 1, 1], [0, 0, 1], [0, 0, 0]], [[1, 1, 1], [0, 0, 0], [1, 1, 0]], [[1, 1, 1]] * 3], bool
    ):
        tokens = np.where(valid, TOKENS[read[:, None] + valid.cumsum(1) - 1], 999)
        logits, cache = step(model, cache, tokens, valid)
        read += valid.sum(1)
        rows = valid.any(1) & (read <= 8)
        assert_logits(logits.materialize()[rows], expected[read[rows] - 1])
    assert np.isnan(logits.materialize()[0]).all()


def test_a_lone_bf16_row(folder):
    model = llama.load_model(folder, jnp.bfloat16)
    logits, _ = step(model, model.new_cache(1, 4), TOKENS[None, :1])
    assert_logits(logits.materialize(), exact_logprobs(WEIGHTS, TOKENS[:1]), tolerance=0.2)


def test_constrained_decoding_sees_new_weights(folder):
    model, options = llama.load_model(folder), [[4, 5, 6, 7], [4, 5, 6, 8, 9], [4, 5], [4, 10, 10]]
    trie, prompts = TokenTrie.from_sequences(options, eos_id=0), [[1, 2, 3], [7]]
    for weights in [WEIGHTS, WEIGHTS | {"model.norm.weight": -WEIGHTS["model.norm.weight"]}]:
        model.model.norm.weight[...] = weights["model.norm.weight"].astype(np.float32)
        logits, cache = step(model, model.new_cache(2, 8), *llama.left_pad(prompts))
        chosen = generate(jax.random.key(0), model.step, cache, logits, trie, temperature=0, width=[2])
        for prompt, index, scores in zip(
            prompts, chosen.option, score_options(model.extend, cache, logits, trie), strict=True
        ):
            tables = [exact_logprobs(weights, prompt + option)[len(prompt) - 1 :] for option in options]
            totals = [
                table[range(len(table)), [*option, 0]].sum() for table, option in zip(tables, options, strict=True)
            ]
            np.testing.assert_allclose(scores, totals, atol=1e-4)
            assert options[index][1] == max([5, 10], key=tables[0][1].__getitem__)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"num_hidden_layers": 1}, "would ignore"),
        ({"intermediate_size": 40}, "has shape"),
    ],
)
def test_refuses_what_it_would_get_wrong(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        llama.load_model(save(tmp_path, WEIGHTS, **config))


def test_refuses_a_tied_head_that_differs(tmp_path):
    with pytest.raises(ValueError, match="differ"):
        llama.load_model(save(tmp_path, random_weights(tied=False)))


def test_reads_theta_where_transformers_5_saves_it():
    config = CONFIG | {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}
    assert llama.Config.from_hugging_face(config).rope_theta == 7.0


def test_score_text(script, folder, capsys):
    script("score_text.py")["main"](["the cat sat down", "--model", folder])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    table = exact_logprobs(WEIGHTS, [4, 5, 6])
    expected = np.stack([table[range(3), [5, 6, 7]], -(np.exp(table) * table).sum(1)], axis=1)
    np.testing.assert_allclose(np.array([row[:2] for row in rows], float), expected, atol=2e-4)
    assert [row[2] for row in rows] == ["'cat'", "'sat'", "'down'"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("score_text.py", [""], "at least two tokens"),
        ("score_text.py", ["cat " * 25], "limit is 24"),
        ("constrained.py", ["cat"], "no options"),
        ("constrained.py", ["cat", "--options-file", "missing.txt"], "missing.txt"),
    ],
)
def test_scripts_explain_bad_input(script, folder, capsys, name, arguments, message):
    with pytest.raises(SystemExit):
        script(name)["main"]([*arguments, "--model", folder])
    assert message in capsys.readouterr().err


def test_constrained_example(script, folder, tmp_path, capsys):
    (tmp_path / "options.txt").write_bytes("New York\r\n\r\nJosé\r\ncat\r\n".encode())
    script("constrained.py")["main"](["the", "cat", "--options-file", str(tmp_path / "options.txt"), "--model", folder])
    first = exact_logprobs(WEIGHTS, [1, 4, 0, 2])[-1]
    assert capsys.readouterr().out.splitlines()[0] == ["cat", "New York", "José"][first[[5, 8, 10]].argmax()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_options_files_as_people_save_them(script, tmp_path, encoding, end):
    (tmp_path / "options.txt").write_bytes(end.join(["José ", "", " \t", "New York", ""]).encode(encoding))
    assert script("constrained.py")["read_options"](tmp_path / "options.txt") == ["José", "New York"]


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "José"), ("utf-16le", "cat")])
def test_an_options_file_in_another_encoding_needs_it_named(script, tmp_path, encoding, text):
    read_options, path = script("constrained.py")["read_options"], tmp_path / "options.txt"
    path.write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        read_options(path)
    assert read_options(path, encoding) == [text]


def test_a_tokenizer_saved_with_truncation_and_padding_reads_the_whole_text(tmp_path):
    folder = save(tmp_path, WEIGHTS)
    expected = llama.Tokenizer(folder).encode(text := " ".join(WORDS[:5]))
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<end>"}
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"truncation": truncation, "padding": padding}))
    assert llama.Tokenizer(folder).encode(text) == expected
    assert len(expected) == 5
