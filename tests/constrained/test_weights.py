"""Whatever kind of callable the step function is, a result follows the weights that it has now."""

import contextvars
import functools
import gc
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.special import log_softmax

from jlogp.constrained import TokenTrie, generate, score_options, snapshot
from jlogp.constrained.weights import jit_with_current_weights

pytestmark = pytest.mark.quick_compile

TRIE, PROMPT = TokenTrie.from_sequences([[1, 1], [1, 2]], eos_id=0), np.zeros((1, 3), np.float32)
TABLES = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
GLOBAL, CONTEXT, MODULE = None, contextvars.ContextVar("model"), types.ModuleType("weights")


def bigram(table, state, tokens, valid):
    return jax.nn.relu(jnp.asarray(table)[tokens[:, 0]] + 9), state


class Plain:
    def __init__(self):
        self.table = jnp.zeros((3, 3))

    def step(self, *args):
        return bigram(self.table, *args)

    __call__ = step

    def load(self, table):
        self.table = jnp.asarray(table)


class InPlace(Plain):
    def __init__(self):
        self.table = np.zeros((3, 3), np.float32)

    def load(self, table):
        self.table[...] = table


class InNumPy(Plain):
    def load(self, table):
        self.table = table.copy()


def nnx_module():
    nnx = pytest.importorskip("flax.nnx")

    class Module(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jnp.zeros((3, 3)))

        def step(self, *args):
            return bigram(self.table[...], *args)

        def load(self, table):
            self.table[...] = jnp.asarray(table)

    return Module()


def through_a_global(model):
    setattr(sys.modules[__name__], "GLOBAL", model)  # noqa: B010
    return Partial(lambda unused, *args: GLOBAL.step(*args), jnp.zeros(1))


def through_a_module(model):
    MODULE.model = model
    return lambda *args: MODULE.model.step(*args)


def through_a_context(model):
    CONTEXT.set(model)
    return lambda *args: CONTEXT.get().step(*args)


def through_a_scan(model):
    def body(tokens, _):
        return tokens, model.step((), tokens, None)[0]

    return lambda state, tokens, valid: (jax.lax.scan(body, tokens, length=1)[1][0], state)


def through_an_inner_jit(model):
    inner = jax.jit(lambda *args: model.step(*args))
    return lambda *args: inner(*args)


KINDS = {
    "closure": (nnx_module, lambda model: lambda *args: model.step(*args)),
    "partial": (nnx_module, lambda model: functools.partial(type(model).step, model)),
    "Partial of a method": (nnx_module, lambda model: Partial(model.step)),
    "Partial of a plain object": (Plain, lambda model: Partial(Plain.step, model)),
    "method of a pytree": (nnx_module, lambda model: model.step),
    "method": (Plain, lambda model: model.step),
    "object": (Plain, lambda model: model),
    "NumPy in place": (InPlace, lambda model: model.step),
    "global": (Plain, through_a_global),
    "module": (Plain, through_a_module),
    "context": (Plain, through_a_context),
    "scan": (Plain, through_a_scan),
    "scan of NumPy": (InNumPy, through_a_scan),
    "jit": (nnx_module, lambda model: jax.jit(model.step)),
    "inner jit": (Plain, through_an_inner_jit),
    "inner jit of NumPy": (InPlace, through_an_inner_jit),
    "weak reference": (Plain, lambda model: lambda *args, ref=weakref.ref(model): ref().step(*args)),  # noqa: B008
}


def assert_generates_from(table, step):
    result = generate(jax.random.key(0), step, (), PROMPT, TRIE, temperature=0, width=1)
    np.testing.assert_allclose(result.logprobs[0, 1], log_softmax(np.float64(table)[1, 1:]).max(), atol=2e-6)


def assert_scores_from(table, step):
    logprobs = log_softmax(np.float64(table), axis=1)
    expected = -np.log(3) + logprobs[1, 1:] + logprobs[1:, 0]
    np.testing.assert_allclose(score_options(step, (), PROMPT, TRIE)[0], expected, rtol=2e-6)


@jit_with_current_weights
def read_every_token(static, step, state):
    """A loop around a step function, as in decoding, that is quick to trace."""
    return jax.lax.map(lambda tokens: step(state, tokens, None)[0][0], jnp.arange(3).reshape(3, 1, 1))


def assert_reads(table, step):
    np.testing.assert_allclose(read_every_token(None, step, ()), table + 9, rtol=1e-6)


def check_updates(kind, check, tables=TABLES):
    make, as_step = KINDS[kind]
    model = make()
    step = as_step(model)
    for table in tables:
        model.load(table)
        check(table, step)


@pytest.mark.parametrize("kind", KINDS)
def test_new_weights_are_used(kind):
    check_updates(kind, assert_reads)


@pytest.mark.parametrize("kind", ["closure", "partial", "Partial of a method"])
def test_scores_follow_an_update(kind):
    check_updates(kind, assert_scores_from, TABLES[:2])


@pytest.mark.parametrize("number", [float, jnp.float32])
def test_a_new_number_is_used(number):
    table = jnp.asarray(TABLES[0])
    step = lambda *args: bigram(table * scale, *args)
    for value in (1.0, 0.5):
        scale = number(value)
        assert_reads(value * TABLES[0], step)


@pytest.mark.parametrize("make", [Plain, InNumPy])
def test_weights_that_a_checkpoint_remembers_are_never_used(make):
    model = make()
    step = jax.checkpoint(lambda *args: model.step(*args))
    with pytest.raises(ValueError, match="has since been replaced"):
        for table in TABLES:
            model.load(table)
            assert_reads(table, step)


def test_new_weights_are_used_when_there_is_too_much_to_look_through(monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_OBJECTS", 3)
    test_new_weights_are_used("method")


def test_a_closure_is_traced_only_for_new_weights_and_compiled_once_and_frees_the_old(caplog):
    model, traces = nnx_module(), []

    def step(*args):
        traces.append(None)
        return model.step(*args)

    model.load(TABLES[0])
    assert_generates_from(TABLES[0], step)
    old = weakref.ref(jax.tree.leaves(model.table)[0])
    model.load(TABLES[1])
    gc.collect()
    assert old() is None
    with jax.log_compiles():
        for _ in range(3):
            assert_generates_from(TABLES[1], step)
    assert len(traces) == 2
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
