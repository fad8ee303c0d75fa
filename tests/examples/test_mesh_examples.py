import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def output_of(*arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=env, check=True, capture_output=True, text=True
    ).stdout


def test_vocab_parallel_agrees_with_one_device():
    errors = re.findall(r"differs by (\S+)", output_of("examples/vocab_parallel.py"))
    assert len(errors) == 2
    assert max(map(float, errors)) < 1e-5


def test_both_kinds_of_pmap_learn_alike():
    _, by_data, by_vocab = np.loadtxt(output_of("examples/pmap_train.py").splitlines()[2:]).T
    np.testing.assert_allclose(by_data, by_vocab, atol=1e-3)
    assert by_vocab[-1] < by_vocab[0] / 100
