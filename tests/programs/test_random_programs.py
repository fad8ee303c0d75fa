"""A few seeded programs, and tests of the machinery that draws, runs and shrinks them."""

import itertools

import pytest
from jax import lax

import jlogp
from tests.programs import check, draw, syntax
from tests.programs.functions import FUNCTIONS, HEADS
from tests.programs.syntax import Call, Derivative, Head, Jit, Program, Scan, Sum, Task

pytestmark = pytest.mark.quick_compile


def first(count, seed=0):
    return list(itertools.islice(draw.programs(seed), count))


@pytest.mark.parametrize("program", first(25))
def test_program_matches_full_logits(program):
    check.check(program)


@pytest.mark.parametrize("program", first(4, seed=1))
def test_plain_formulas_under_real_transforms_match_too(program):
    check.check(program, stand_in=True)


def test_draws_cover_the_tables_and_print_as_python():
    programs = first(200)
    nodes = [node for program in programs for node, _ in program.walk()]
    tasks = [node.task for node in nodes if isinstance(node, Call)]
    assert {task.function for task in tasks} == FUNCTIONS.keys()
    assert {head.kind for task in tasks for head in task.heads} == HEADS.keys()
    assert {type(node) for node in nodes} == set(syntax.Node.__subclasses__())
    assert all(eval(str(program), dict(vars(syntax))) == program for program in programs)


def test_a_lost_gradient_is_found_and_shrunk(monkeypatch):
    right = jlogp.token_logprobs
    monkeypatch.setattr(jlogp, "token_logprobs", lambda *args, **options: lax.stop_gradient(right(*args, **options)))
    faulty, sound = Call(Task("token_logprobs", (Head(),), masked=True)), Call(Task("token_stats", (Head(),)))
    program = Program((Jit(Derivative("vjp", ("logits",), Sum(sound, Scan(("labels",), faulty)))),))
    small, result = check.shrink(program, check.outcome(program))
    assert result.kind == "wrong"
    assert small == Program((Derivative("grad", ("logits",), Call(Task("token_logprobs", (Head(),)))),))
