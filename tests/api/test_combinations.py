"""All features, crossed at random, against plain autodiff in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jlogp
from jlogp._backends.xla import plan
from tests.api.test_divergences import check_divergence
from tests.api.test_loss import check_loss, regularised
from tests.api.test_sampling import check_top
from tests.meshes import SKYRL, TUNIX
from tests.oracle import Problem, check, check_stats, plain_stats, plain_stats_on

pytestmark = pytest.mark.quick_compile


def logprobs(problem, **how):
    check(
        problem,
        lambda z, **o: jlogp.token_logprobs(z, problem.labels, **o),
        lambda z: plain_stats(z, problem.labels)[0],
        **how,
    )


def support(problem, **how):
    labels, ids = problem.labels, problem.ids(4)
    check(
        problem,
        lambda z, **o: jlogp.token_stats(z, labels, support=ids, **o),
        lambda z: plain_stats_on(ids, z, labels),
        **how,
    )


def gather(problem, **how):
    ids = problem.ids(4)
    plain = lambda z: jnp.where(ids < 0, 0, jnp.take_along_axis(jax.nn.log_softmax(z), ids, -1))
    check(problem, lambda z, **options: jlogp.gather_logprobs(z, ids, **options), plain, **how)


CHECKS = {
    "logprobs": logprobs,
    "stats": check_stats,
    "support": support,
    "gather": gather,
    "top": lambda problem, **how: check_top(problem, 3, **how),
    "loss": lambda problem, **how: check_loss(problem, regularised, **how),
    "kl": lambda problem, **how: check_divergence("kl", problem, "embedding", **how),
    "js": lambda problem, **how: check_divergence("js", problem, "embedding", **how),
}
CHOICES = {
    "head": ["array", "kernel", "embedding", "head_fn"],
    "dtype": ["float32", "bfloat16", "float16"],
    "bias": [False, True],
    "softcap": [None, 3.0],
    "temperature": [None, 0, 1, 2],
    "masked": [False, True],
    "vocab_size": [None, 29, jlogp.VocabLayout(26, 5, num_shards=4, padded_size=40)],
    "lora": [None, 0, 3],
}


@settings(max_examples=16)
@given(rng=st.randoms(use_true_random=True))
def test_any_combination(rng):
    problem = Problem(
        tokens=(2, 6), columns=40, seed=rng.randrange(100), **{k: rng.choice(v) for k, v in CHOICES.items()}
    )
    name, layout, explicit = rng.choice(list(CHECKS)), rng.choice([None, None, TUNIX, SKYRL]), rng.choice([False, True])
    how = {"wrt": rng.choice([None, ["logits" if problem.head == "array" else "hidden"]])}
    if layout is not None:
        layout = SKYRL if problem.head == "head_fn" else layout  # With D split, its own matmul would be ambiguous.
        how |= {"place": layout.placer(explicit, problem.head, "embedding"), "vocab_axis": None if explicit else "tp"}
        if isinstance(problem.vocab_size, jlogp.VocabLayout):
            problem = dataclasses.replace(
                problem, vocab_size=dataclasses.replace(problem.vocab_size, num_shards=layout.axes["tp"])
            )
    problem = problem.tiled(
        rng.choice([2, 4, 64]), rng.choice([3, 8, 64]), plan.GPU if rng.random() < 0.4 else plan.CPU
    )
    print(name, problem, layout, explicit, how["wrt"])
    CHECKS[name](problem, **how)
