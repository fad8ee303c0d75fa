import jax
import jax.numpy as jnp
import pytest

import jlogp
from tests.oracle import Problem, check, check_stats, plain_stats, plain_stats_on

pytestmark = pytest.mark.quick_compile

HEADS = ["array", "kernel", "embedding", "head_fn"]
EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 2, "masked": True, "vocab_size": 30}


@pytest.mark.parametrize("head", HEADS)
def test_one_tile(head):
    check_stats(Problem(head, **EVERYTHING))


@pytest.mark.parametrize("head", HEADS)
def test_many_tiles(head):
    check_stats(Problem(head, lora=3, **EVERYTHING).tiled())


@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.parametrize("head", ["kernel", "embedding"])
def test_frozen_head(head, rows):
    check_stats(Problem(head, lora=0, **EVERYTHING).tiled(rows), "logprobs", wrt=["hidden", "temperature", "a"])


def test_frozen_head_fn():
    problem = Problem("head_fn", lora=0, **EVERYTHING).tiled()
    ours = lambda logits, **options: jlogp.token_logprobs(logits, problem.labels, **options)
    check(problem, ours, lambda z: plain_stats(z, problem.labels).logprobs, ["hidden", "temperature", "a"])


@pytest.mark.parametrize("field", ["entropy", "logsumexp"])
def test_frozen_head_with_other_statistics(field):
    check_stats(Problem(masked=True).tiled(), field, wrt=["hidden"])


@pytest.mark.parametrize(("head", "dtype"), [("array", "bfloat16"), ("embedding", "bfloat16"), ("kernel", "float16")])
def test_narrow_dtypes(head, dtype):
    check_stats(Problem(head, dtype=dtype, masked=True).tiled())


@pytest.mark.parametrize("tokens", [(), (5,), (2, 1, 3), (0,), (2, 0)])
@pytest.mark.parametrize("head", ["array", "kernel"])
def test_any_leading_axes(head, tokens):
    check_stats(Problem(head, tokens))


@pytest.mark.parametrize(
    ("head", "count"), [("array", 5), ("kernel", 5), ("embedding", 5), ("head_fn", 5), ("kernel", 300)]
)
def test_support(head, count):
    problem = Problem(head, lora=0, **EVERYTHING).tiled()
    labels, support = problem.labels, problem.ids(count)
    check(
        problem,
        lambda z, **o: jlogp.token_stats(z, labels, support=support, **o),
        lambda z: plain_stats_on(support, z, labels),
    )


@pytest.mark.parametrize(("head", "wrt"), [("array", None), ("kernel", None), ("embedding", ["hidden"])])
def test_gather(head, wrt):
    problem = Problem(head, **EVERYTHING).tiled()
    ids = problem.ids(5)

    def plain(z):
        return jnp.where(ids < 0, 0, jnp.take_along_axis(jax.nn.log_softmax(z), ids, -1))

    check(problem, lambda z, **options: jlogp.gather_logprobs(z, ids, **options), plain, wrt)
