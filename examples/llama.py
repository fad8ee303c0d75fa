"""A small Llama-style decoder in Flax NNX, shared by the examples.

Module paths are Hugging Face's (`model.layers.0.self_attn.q_proj`, `lm_head`), so checkpoints and PEFT adapters match
by name. The model returns `LazyLogits`: the head is multiplied only by the jlogp function that needs it.

    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")        # or Llama(TINY, rngs=nnx.Rngs(0))
    logits = model(tokens, segment_ids)                              # [B, T, V]
    logits, cache = model.step(model.new_cache(batch, capacity), tokens, valid)      # [B, V]
"""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import jax.numpy as jnp
import jinja2.sandbox
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

import jlogp

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of Hugging Face's `config.json` that shape the computation, with its defaults."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> "Config":
        """Reads a parsed `config.json`, and refuses one that this decoder would compute wrongly."""
        given = {name: value for name, value in config.items() if value is not None}
        given |= given.get("rope_scaling") or given.get("rope_parameters") or {}
        supported = {
            "model_type": "llama",
            "hidden_act": "silu",
            "rope_type": "default",
            "type": "default",  # the older spelling of rope_type
            "rope_interleaved": False,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
            "quantization_config": None,
        }
        for name, value in supported.items():
            if given.get(name, value) != value:
                raise ValueError(f"config.json has {name}={given[name]!r}, but this decoder supports only {value!r}.")
        given.setdefault("num_key_value_heads", given["num_attention_heads"])
        given.setdefault("head_dim", given["hidden_size"] // given["num_attention_heads"])
        return cls(**{field.name: given[field.name] for field in dataclasses.fields(cls) if field.name in given})

    def check_length(self, length: int) -> None:
        if length > self.max_position_embeddings:
            raise ValueError(f"The text has {length} tokens; this model's limit is {self.max_position_embeddings}.")


TINY = Config(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    tie_word_embeddings=True,
)


class KeysValues(NamedTuple):
    keys: Array  # [B, key-value heads, capacity, head_dim]
    values: Array


class Cache(NamedTuple):
    """What each row has read so far. Every leaf has the batch first, so rows can be repeated or selected."""

    layers: tuple[KeysValues, ...]
    lengths: Array  # [B]


class Places(NamedTuple):
    """Where a block's tokens stand in their sequences."""

    positions: Array  # [B, T]
    visible: Array  # [B, T, keys]
    slots: Array | None = None  # [B, T]: where each token goes in the cache; past its end for padding


def _dot(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    """A lone bf16 row goes in twice: for one row, XLA on the CPU widens the whole kernel to f32 first."""
    if x.dtype == jnp.bfloat16 and x.size == x.shape[-1]:
        return jax.lax.dot_general(jnp.concatenate([x, x]), kernel, *args, **kwargs)[:1]
    return jax.lax.dot_general(x, kernel, *args, **kwargs)


def _linear(inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, param_dtype=dtype, dot_general=_dot, rngs=rngs)


def _rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary position embedding of `x [B, T, heads, head_dim]`; feature `i` pairs with `i + head_dim / 2`."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * (theta ** (-np.arange(half) / half)).astype(np.float32)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _write(stored: Array, block: Array, slots: Array) -> Array:
    rows = jnp.arange(len(stored))[:, None]
    return stored.at[rows, :, slots].set(block.astype(stored.dtype), mode="drop")


class RMSNorm(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike):
        self.weight = nnx.Param(jnp.ones(config.hidden_size, dtype))
        self.epsilon = config.rms_norm_eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * scale).astype(x.dtype) * self.weight[...][None, None]


class Attention(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.config = config
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = _linear(config.hidden_size, queries, config.attention_bias, dtype, rngs)
        self.k_proj = _linear(config.hidden_size, keys, config.attention_bias, dtype, rngs)
        self.v_proj = _linear(config.hidden_size, keys, config.attention_bias, dtype, rngs)
        self.o_proj = _linear(queries, config.hidden_size, config.attention_bias, dtype, rngs)

    def __call__(self, x: Array, places: Places, past: KeysValues | None) -> tuple[Array, KeysValues]:
        config, (batch, length, _) = self.config, x.shape
        q, k, v = (
            project(x).reshape(batch, length, -1, config.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(q, places.positions, config.rope_theta), _rotate(k, places.positions, config.rope_theta)
        if past is None:
            seen = KeysValues(k.swapaxes(1, 2), v.swapaxes(1, 2))
        else:
            seen = KeysValues(_write(past.keys, k, places.slots), _write(past.values, v, places.slots))

        q = q.reshape(batch, length, config.num_key_value_heads, -1, config.head_dim)  # g query heads share a key head
        scores = jnp.einsum("bthgd,bhsd->bhtgs", q, seen.keys, preferred_element_type=jnp.float32)
        scores = jnp.where(places.visible[:, None, :, None], scores * config.head_dim**-0.5, -jnp.inf)
        mixed = jnp.einsum("bhtgs,bhsd->bthgd", jax.nn.softmax(scores).astype(v.dtype), seen.values)
        return self.o_proj(mixed.reshape(batch, length, -1)), seen


class MLP(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size, config.mlp_bias, dtype, rngs)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size, config.mlp_bias, dtype, rngs)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size, config.mlp_bias, dtype, rngs)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.input_layernorm = RMSNorm(config, dtype)
        self.self_attn = Attention(config, dtype, rngs)
        self.post_attention_layernorm = RMSNorm(config, dtype)
        self.mlp = MLP(config, dtype, rngs)

    def __call__(self, x: Array, places: Places, past: KeysValues | None) -> tuple[Array, KeysValues]:
        attended, seen = self.self_attn(self.input_layernorm(x), places, past)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), seen


class Decoder(nnx.Module):
    """Tokens to final hidden states."""

    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs):
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs)
        self.layers = nnx.List([Layer(config, dtype, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config, dtype)

    def __call__(self, tokens: Array, segment_ids: Array | None = None) -> Array:
        """Hidden states `[B, T, D]`. A token sees only its own segment; segment id 0 is padding."""
        index = jnp.arange(tokens.shape[1])[None]
        positions = index if segment_ids is None else jlogp.reset_position_ids(segment_ids)
        distance = index[:, :, None] - index[:, None, :]
        places = Places(positions, visible=(distance >= 0) & (distance <= positions[:, :, None]))
        x = self.embed_tokens(tokens if segment_ids is None else jnp.where(segment_ids != 0, tokens, 0))
        for layer in self.layers:
            x, _ = layer(x, places, None)
        return self.norm(x)

    def extend(self, cache: Cache, tokens: Array, valid: Array) -> tuple[Array, Cache]:
        """Appends each row's valid tokens to the cache. A row that outgrows the cache gets NaN hidden states."""
        capacity = cache.layers[0].keys.shape[2]
        counts = cache.lengths[:, None] + jnp.cumsum(valid, axis=1, dtype=jnp.int32)
        positions = jnp.maximum(counts - 1, 0)
        visible = jnp.arange(capacity)[None, None] <= positions[:, :, None]
        places = Places(positions, visible, slots=jnp.where(valid, positions, capacity))
        x, layers = self.embed_tokens(jnp.where(valid, tokens, 0)), []
        for layer, past in zip(self.layers, cache.layers, strict=True):
            x, seen = layer(x, places, past)
            layers.append(seen)
        hidden = jnp.where(positions[:, :, None] < capacity, self.norm(x), jnp.nan)
        return hidden, Cache(tuple(layers), counts[:, -1])


class Llama(nnx.Module):
    """The decoder and its head. A tied `lm_head` is an `nnx.Embed` of its own that shares the table's `Param`."""

    def __init__(self, config: Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs):
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.model = Decoder(config, dtype, rngs)
        if config.tie_word_embeddings:
            # Two modules, so that each can take its own adapter.
            self.lm_head = nnx.Embed(config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs)
            self.lm_head.embedding = self.model.embed_tokens.embedding
        else:
            self.lm_head = nnx.Linear(
                config.hidden_size, config.vocab_size, use_bias=False, param_dtype=dtype, rngs=rngs
            )

    def __call__(self, tokens: Array, segment_ids: Array | None = None) -> jlogp.LazyLogits:
        """Logits `[B, T, V]` for the token after each of `tokens [B, T]`."""
        return self.logits(self.model(tokens, segment_ids))

    def logits(self, hidden: Array) -> jlogp.LazyLogits:
        if isinstance(self.lm_head, nnx.Embed):
            return jlogp.lazy_logits(hidden, embedding=self.lm_head.embedding[...])
        if isinstance(self.lm_head, nnx.Linear):
            return jlogp.lazy_logits(hidden, kernel=self.lm_head.kernel[...])
        return jlogp.defer(self.lm_head)(hidden)  # A head with an adapter.

    def new_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache with room for `capacity` tokens a row."""
        shape = (batch, self.config.num_key_value_heads, capacity, self.config.head_dim)
        layers = [KeysValues(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in self.model.layers]
        return Cache(tuple(layers), jnp.zeros(batch, jnp.int32))

    def step(self, cache: Cache, tokens: Array, valid: Array | None = None) -> tuple[jlogp.LazyLogits, Cache]:
        """Reads a ragged block `tokens [B, W]`, and returns the logits `[B, V]` after each row's last valid token."""
        valid = jnp.ones(tokens.shape, bool) if valid is None else valid
        hidden, cache = self.model.extend(cache, tokens, valid)
        last = jnp.max(jnp.where(valid, jnp.arange(tokens.shape[1])[None], 0), axis=1)
        return self.logits(hidden[jnp.arange(len(tokens)), last]), cache

    def extend(self, cache: Cache, tokens: Array, valid: Array) -> tuple[jlogp.LazyLogits, Cache]:
        """As `step`, with the logits `[B, W, V]` after every token."""
        hidden, cache = self.model.extend(cache, tokens, valid)
        return self.logits(hidden), cache


def model_file(name: str, filename: str) -> Path:
    """A file of the model `name`: a folder, or a repository on the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name, filename)
    if name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"There is no folder {name}.")
    return Path(huggingface_hub.hf_hub_download(name, filename))


class Tokenizer:
    """A model's tokenizer and chat template."""

    def __init__(self, name: str = DEFAULT_MODEL):
        self.name = name
        # A tokenizer saved after training often keeps that run's truncation and padding.
        saved = json.loads(model_file(name, "tokenizer.json").read_bytes()) | {"truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
        # tokenizers 1 encodes only once compiled, but transformers 5 holds an environment to tokenizers 0.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode([int(token) for token in tokens], skip_special_tokens=False)

    @property
    def eos_id(self) -> int:
        return self._tokenizer.token_to_id(self._settings["eos_token"])

    def chat(self, message: str) -> str:
        """The text of a conversation in which the user has said `message` and the model speaks next."""
        source = self._settings.get("chat_template") or model_file(self.name, "chat_template.jinja").read_text("utf-8")
        template = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
        messages = [{"role": "user", "content": message}]
        return template.render(self._settings, messages=messages, add_generation_prompt=True)

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        settings = json.loads(model_file(self.name, "tokenizer_config.json").read_bytes())
        # A special token is saved as its text, or as an object that holds its text.
        return {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}


def _read_weights(name: str) -> dict[str, np.ndarray]:
    pattern = "model*.safetensors"
    folder = name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=pattern)
    weights: dict[str, np.ndarray] = {}
    for file in sorted(Path(folder).glob(pattern)):
        shard = safetensors.numpy.load_file(file)
        if shard.keys() & weights.keys():
            raise ValueError(f"{file} repeats weights of another file: keep one checkpoint in the folder.")
        weights |= shard
    return weights


def load_model(name: str = DEFAULT_MODEL, dtype: DTypeLike = jnp.float32) -> Llama:
    """Loads a safetensors checkpoint. Every weight must be there with the right shape, and none left over."""
    config = Config.from_hugging_face(json.loads(model_file(name, "config.json").read_bytes()))
    weights = _read_weights(name)
    if config.tie_word_embeddings and "lm_head.weight" in weights:
        head = weights.pop("lm_head.weight")
        if not np.array_equal(head, weights.setdefault("model.embed_tokens.weight", head)):
            raise ValueError(f"{name} sets tie_word_embeddings, but its lm_head and embed_tokens differ.")

    model = nnx.eval_shape(lambda: Llama(config, dtype=dtype, rngs=nnx.Rngs(0)))
    for path, parameter in nnx.to_flat_state(nnx.state(model)):
        module = "model.embed_tokens" if path[-1] == "embedding" else ".".join(map(str, path[:-1]))
        key = f"{module}.{'bias' if path[-1] == 'bias' else 'weight'}"
        if key not in weights:
            raise ValueError(f"No model*.safetensors file of {name} holds {key}.")
        value = weights.pop(key).T if path[-1] == "kernel" else weights.pop(key)
        if value.shape != parameter.shape:
            raise ValueError(f"{key} of {name} has shape {value.shape}, but config.json implies {parameter.shape}.")
        parameter.set_value(jnp.asarray(value.astype(dtype, order="C")))
    if unused := sorted(key for key in weights if not key.endswith("rotary_emb.inv_freq")):
        raise ValueError(f"{name} has weights that this decoder would ignore: {unused[:3]}.")
    return model


def left_pad(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Prompts of different lengths as `tokens` and `valid` for `Llama.step`."""
    width = max(map(len, rows))
    tokens = np.array([[0] * (width - len(row)) + list(row) for row in rows], np.int32)
    return tokens, np.arange(width)[None] >= np.array([[width - len(row)] for row in rows])
