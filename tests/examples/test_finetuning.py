"""The quick start and the training examples, offline, on a tiny checkpoint."""

import csv
import importlib
import json
import math
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from test_llama import WEIGHTS, save

from examples import llama, quickstart
from jlogp import lora

pytestmark = pytest.mark.quick_compile


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama", llama)
    return lambda name: importlib.import_module(f"examples.{name}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokens are the numbers from 10 to 99, a few words, and one for everything else."""
    folder = Path(save(tmp_path_factory.mktemp("model"), WEIGHTS, max_position_embeddings=64))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = ["<end>", "<unknown>", "The", "answer", "is", "and", *map(str, range(10, 100))]
    tokenizer["model"]["vocab"] = {word: i for i, word in enumerate(words)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def numbers_after(label, text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", text.split(label)[1].splitlines()[0])]


def test_grpo_raises_the_reward_and_saves_its_adapter(example, folder, tmp_path, capsys, monkeypatch):
    grpo = example("grpo")
    # A random model cannot learn to compare numbers in seconds, but it can learn to begin with a high one.
    monkeypatch.setattr(grpo, "reward", lambda completion, _: float(completion[0] in "6789"))
    grpo.main(["--model", folder, "--steps", "12", "--learning-rate", "0.03", "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    before, after = numbers_after("Held-out reward", printed)
    assert after > before + 0.2
    assert numbers_after("importance ratio", printed)[0] < 1e-4
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
    model = llama.load_model(folder)
    lora.load_peft(model, tmp_path)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))


def test_grpo_task(example, folder):
    grpo = example("grpo")
    assert [grpo.reward(text, 82) for text in (" 82.", "82", " 820", " 37 82", " 8")] == [1, 1, 0, 0, 0]
    seen, held_out = (
        {frozenset(item["tokens"].tolist()) for item in part}
        for part in grpo.split_questions(llama.Tokenizer(folder), 64)
    )
    assert len(held_out) == 64
    assert not seen & held_out


def test_distillation_brings_the_student_nearer(example, folder, tmp_path, capsys):
    text, log = tmp_path / "text.txt", tmp_path / "memory.log"
    text.write_text(" ".join(map(str, np.random.default_rng(0).integers(10, 100, 1024))))
    example("distill").main(["--model", folder, "--text", str(text), "--log", str(log), "--steps", "10"])
    before, after = numbers_after("R^2", capsys.readouterr().out)
    assert before < after < 1
    assert [row["stage"] for row in csv.DictReader(log.read_text().splitlines())] == ["loaded", "trained"]


def test_dpo_starts_at_the_reference_and_learns(example, folder, capsys):
    example("dpo").main(["--model", folder])
    first, last = numbers_after("DPO loss", capsys.readouterr().out)
    assert first == pytest.approx(math.log(2), abs=1e-3)
    assert last < first - 0.02


def test_quickstart_agrees_with_the_plain_formula():
    logprob_error, gradient_error = quickstart.main(["--length", "8", "--width", "16", "--vocab", "300"])
    assert logprob_error < 1e-5
    assert gradient_error < 1e-2
