import json
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from tpuchat.catalog.source import Source
from tpuchat.engine.inspect import stored_tensors
from tpuchat.errors import BadInput


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(stored_tensors, "CHUNK", 16)


def state():
    torch.manual_seed(0)
    return {
        "matrix": torch.randn(9, 7).bfloat16(),
        "stack": torch.randn(3, 5, 4),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "mask": torch.rand(5) > 0.5,
    }


def assert_reads(folder, expected):
    found = stored_tensors.list_tensors(Source("model", folder))
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert (tensor.shape, tensor.dtype) == (expected[name].shape, expected[name].dtype)
        assert torch.equal(tensor.read(), expected[name])
        assert [one for chunk in tensor.chunks() for one in chunk.flatten().tolist()] == expected[
            name
        ].flatten().tolist()
    return found


def test_shards_of_safetensors_are_read_in_chunks(tmp_path):
    saved = state()
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(saved)}
    for file in set(files.values()):
        save_file({name: saved[name] for name in saved if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    found = assert_reads(tmp_path, saved)
    assert [len(chunk) for chunk in found["matrix"].chunks()] == [16, 16, 16, 15]


@pytest.mark.parametrize("layout", ["zip", "legacy", "zipped again", "compressed"])
def test_a_pickle_is_read_with_its_views_and_shared_tensors(tmp_path, layout):
    saved, path = state(), tmp_path / "pytorch_model.bin"
    saved |= {"tied": saved["matrix"], "transposed": saved["matrix"].T, "slice": saved["stack"][1:, 2:, ::2]}
    torch.save({"model": saved}, path, _use_new_zipfile_serialization=layout != "legacy")
    if layout in ("zipped again", "compressed"):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if layout == "compressed" else 0) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    if layout == "zip":  # This fails if torch stops noting where each tensor lies.
        assert stored_tensors._can_be_read_in_place(path, torch.load(path, "meta")["model"].values())
    assert_reads(tmp_path, saved)


def test_a_file_that_shrinks_while_it_is_read_is_named(tmp_path):
    save_file({"weight": torch.ones(64)}, tmp_path / "model.safetensors")
    (tensor,) = stored_tensors.list_tensors(Source("model", tmp_path)).values()
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(BadInput, match="ends inside a tensor"):
        tensor.read()
