"""The JSON example, offline, with the grammar engine's masks on a tiny checkpoint."""

import importlib
import json
import re
import string
import sys

import pytest
from test_llama import WEIGHTS, save

from examples import llama

pytestmark = pytest.mark.quick_compile


@pytest.fixture
def json_rollout(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama", llama)
    return importlib.import_module("examples.json_rollout")


def test_a_random_model_writes_valid_json_and_replays_it(json_rollout, tmp_path, capsys):
    # The toy vocabulary is single characters and a few longer pieces, which decode with nothing between them.
    one_layer = {name: value for name, value in WEIGHTS.items() if "layers.1." not in name}
    folder = save(tmp_path, one_layer, num_hidden_layers=1)
    pieces = ["<end>", "<unknown>", *string.ascii_letters, *string.digits, *'{}[]":,. ']
    pieces += ['{"', '":', '",', "name", "legs", "flies", "true", "false"]
    pieces += [f"<unused {i}>" for i in range(llama.TINY.vocab_size - len(pieces))]
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text()) | {"decoder": {"type": "Fuse"}}
    tokenizer["model"]["vocab"] = {piece: i for i, piece in enumerate(pieces)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    # A prompt of one token lets the first step share its compiled program with the rest.
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": "Q"}))

    json_rollout.main(["--model", folder, "--learning-rate", "0.001"])
    *completions, _, ratio, loss = capsys.readouterr().out.splitlines()
    assert [list(json.loads(line.split(maxsplit=1)[1])) for line in completions] == [["name", "legs", "flies"]] * 8
    assert float(re.search(r"within (\S+)", ratio)[1]) < 1e-4
    before, after = map(float, re.findall(r"-?\d+\.\d+", loss))
    assert after < before


@pytest.mark.parametrize("change", [{"name": "Ant"}, {"legs": 3}, {"legs": False}, {"wings": 2}])
def test_an_object_outside_the_schema_is_refused(json_rollout, change):
    with pytest.raises(ValueError, match="does not fit"):
        json_rollout.parse(json.dumps(json_rollout.ANIMALS[0] | change))
