"""A save that is killed leaves the folder as it is at that moment, so each such moment is copied and loaded."""

import json
import os
import shutil

import pytest
from lora_helpers import Holder, linear, snapshot, trained

from jlogp.lora import apply_lora, load_peft, save_peft

STEPS = ("mkdir", "fsync", "replace", "unlink", "rmdir")


def adapted(alpha, seed):
    apply_lora(model := Holder(layer=linear(4, 6)), rank=2, alpha=alpha)
    return trained(model, seed)


def contents(folder):
    """The alpha and the values that the folder loads as, or None if it holds no adapter."""
    try:
        load_peft(model := Holder(layer=linear(4, 6)), folder)
    except FileNotFoundError:
        return None
    return described(model)


def described(model):
    return float(model.layer.get_settings()[1]), snapshot(model)[2]


def moments_of_saving(model, folder, monkeypatch):
    """A copy of the folder after each step of the save that changed it."""
    moments = []

    def recording(step):
        def run(*args, **kwargs):
            step(*args, **kwargs)
            files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
            moments.extend([files] * (files not in moments))

        return run

    with monkeypatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, recording(getattr(os, name)))
        save_peft(model, folder)
    for number, files in enumerate(moments):
        (copy := folder.with_name(f"{folder.name}-{number}")).mkdir()
        for name, content in files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        yield copy


@pytest.mark.parametrize("old_alpha", [8, 32, None])
def test_a_killed_save_loads_as_the_old_adapter_or_the_new(old_alpha, tmp_path, monkeypatch):
    """So does the next save into what it left, if that is killed too."""
    new, third, folder = adapted(32, seed=2), adapted(5, seed=3), tmp_path / "adapter"
    if old_alpha:
        save_peft(adapted(old_alpha, seed=1), folder)
    old, found = contents(folder), []
    for killed in moments_of_saving(new, folder, monkeypatch):
        found.append(contents(killed))
        for twice in moments_of_saving(third, killed, monkeypatch):
            assert contents(twice) in (found[-1], described(third))
        assert sorted(os.listdir(killed)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert found == [old] * found.count(old) + [described(new)] * found.count(described(new))
    assert found[0] == old and found[-1] == described(new)


def test_a_killed_save_keeps_an_adapter_whose_files_are_relative_links(tmp_path, monkeypatch):
    """That is how the Hugging Face cache holds them."""
    old, new, folder = adapted(8, seed=1), adapted(32, seed=2), tmp_path / "adapter"
    save_peft(old, tmp_path / "blobs")
    folder.mkdir()
    for name in os.listdir(tmp_path / "blobs"):
        (folder / name).symlink_to(f"../blobs/{name}")
    for killed in moments_of_saving(new, folder, monkeypatch):
        assert contents(killed) in (described(old), described(new))


def test_a_config_edited_by_hand_is_honoured_even_if_it_is_the_old_one(tmp_path):
    folder, config = tmp_path / "adapter", tmp_path / "adapter/adapter_config.json"
    save_peft(adapted(8, seed=1), folder)
    shutil.copy(config, tmp_path / "old.json")
    save_peft(adapted(32, seed=2), folder)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 3}))
    assert contents(folder) == described(adapted(3, seed=2))
    shutil.copy(tmp_path / "old.json", config)
    assert contents(folder) == described(adapted(8, seed=2))
