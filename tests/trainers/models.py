"""Small instances of Tunix's own model classes, with random weights, and what qwix makes of them."""

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from tunix.models.gemma import model as gemma
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3

# Each family, with whether its head is tied to the embedding. Gemma's always is.
KINDS = [("qwen3", True), ("qwen3", False), ("llama3", True), ("llama3", False), ("gemma", True)]
# qwix matches whole paths, with "/" between their parts. The head of a tied model is `embedder`.
LAYERS, HEAD = r".*(_proj|_einsum)", r"lm_head|embedder"
EVERYTHING = f"{LAYERS}|{HEAD}"
QTYPES = {"int8": {"weight_qtype": jnp.int8}, "nf4": {"weight_qtype": "nf4", "tile_size": 8}}


def make_mesh(fsdp=2, tp=2):
    """A mesh with Tunix's axis names, which are Auto axes."""
    return jax.make_mesh((fsdp, tp), ("fsdp", "tp"), (AxisType.Auto,) * 2)


def build(
    family, *, tied=True, vocab_size=96, width=32, dtype=jnp.float32, mesh=None, seed=0, abstract=False, **config
):
    """A one-layer "qwen3", "llama3" or "gemma" (Gemma 2, with its soft-caps). `config` overrides Tunix's fields.

    Every weight is random, since Tunix starts some at zero. With a `mesh`, each is placed as Tunix annotates it. An
    `abstract` model has shapes in place of arrays, which is enough to compile it.
    """
    model = nnx.eval_shape(lambda: _construct(family, tied, vocab_size, width, dtype, config))
    rng = np.random.default_rng(seed)
    for path, weight in nnx.to_flat_state(nnx.state(model)):
        placement = mesh and NamedSharding(mesh, nnx.get_partition_spec(weight).get_value())
        if abstract:
            weight.set_value(jax.ShapeDtypeStruct(weight.shape, dtype, sharding=placement))
            continue
        values = rng.standard_normal(weight.shape, np.float32) * width**-0.5
        values += path[-1] == "w" and weight.ndim == 1  # These norms multiply by their weight, and Gemma's by 1 + it.
        weight.set_value(jax.device_put(values.astype(dtype), placement))
    return model


def inputs(batch=2, length=6, vocab_size=96, seed=0):
    """The arguments of a call: tokens, positions, no cache, and a causal mask. A call returns `(logits, cache)`."""
    tokens = np.random.default_rng(seed).integers(vocab_size, size=(batch, length), dtype=np.int32)
    positions = np.broadcast_to(np.arange(length, dtype=np.int32), tokens.shape)
    mask = np.broadcast_to(np.tri(length, dtype=bool), (batch, length, length))
    return jnp.asarray(tokens), jnp.asarray(positions), None, jnp.asarray(mask)


def quantised(model, qtype="int8", **rule):
    """A copy of `model` whose weights qwix holds as "int8", with a scale for each column, or as "nf4", in blocks.

    That is every weight that Tunix can then still use: see `quantisable`. `rule` has further fields of qwix's rule.
    """
    provider = qwix.PtqProvider([qwix.QuantizationRule(module_path=quantisable(model), **QTYPES[qtype] | rule)])
    return _in_one_program(lambda model: qwix.quantize_model(model, provider, *inputs(length=1, vocab_size=1)), model)


def with_qwix_lora(model, modules=EVERYTHING, *, rank=2, alpha=3.0, qtype=None, **rule):
    """A copy of `model` with qwix's adapters, whose bases are quantised if there is a `qtype`. No factor is zero."""
    options = {"rank": rank, "alpha": alpha, "lora_b_initializer": jax.nn.initializers.normal(0.1)} | rule
    rules = [qwix.LoraRule(module_path=modules, **options)]
    if qtype:  # The first rule that matches a layer applies.
        both = f"(?=(?:{modules})$)(?:{quantisable(model)})"
        rules.insert(0, qwix.LoraRule(module_path=both, **options | QTYPES[qtype]))
    provider, arguments = qwix.LoraProvider(rules), inputs(length=1, vocab_size=1)
    return _in_one_program(lambda m: qwix.apply_lora_to_model(m, provider, *arguments, rngs=nnx.Rngs(0)), model)


def quantisable(model):
    """Tunix's `Embedder`, and Qwen3's `Einsum`, fail on a quantised weight. So only Llama3 has a quantised head."""
    return r".*mlp/.*_proj" if isinstance(model, qwen3.Qwen3) else f"{LAYERS}|lm_head"


@jax.jit
def logits(model, *arguments):
    """The model's own logits."""
    return model(*arguments)[0]


def _construct(family, tied, vocab_size, width, dtype, overrides):
    sizes = {"num_layers": 1, "embed_dim": width, "hidden_dim": 2 * width}
    sizes |= {"num_heads": 4, "num_kv_heads": 2, "head_dim": width // 4}
    llama_like = sizes | {"vocab_size": vocab_size, "rope_theta": 10_000, "norm_eps": 1e-6}
    if family == "qwen3":
        fields = llama_like | {"use_tied_embedding": tied, "dtype": dtype, "param_dtype": dtype}
        return qwen3.Qwen3(qwen3.ModelConfig(**fields | overrides), rngs=nnx.Rngs(0))
    if family == "llama3":
        fields = llama_like | {"weight_tying": tied}
        return llama3.Llama3(llama3.ModelConfig(**fields | overrides), rngs=nnx.Rngs(0))
    if family != "gemma" or not tied:
        raise ValueError(f"There is no {family!r} with {tied=}: choose one of {KINDS}.")
    fields = sizes | {"num_embed": vocab_size, "final_logit_softcap": 30.0, "attn_logits_soft_cap": 50.0}
    fields |= {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    fields |= {"attention_types": (gemma.AttentionType.GLOBAL,) * (sizes | overrides)["num_layers"]}
    return gemma.Gemma(gemma.ModelConfig(**fields | overrides), rngs=nnx.Rngs(0))


def _in_one_program(transform, model):
    """qwix calls the model once, which takes many times longer if each operation is compiled alone."""
    graphdef, state = nnx.split(model)
    is_abstract = isinstance(jax.tree.leaves(state)[0], jax.ShapeDtypeStruct)
    run = jax.jit(lambda state: transform(nnx.merge(graphdef, state)))
    return run.eval_shape(state) if is_abstract else run(state)
