"""Opening files and folders: archives, indexes, JSON, other programs' files and forks."""

import io
import json
import os
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import qarray as qa

from ..support import foreign_files as files
from ..support.foreign_files import write_folder
from ..support.helpers import assert_same_bits, needs_links, normal

INDEX = "model.safetensors.index.json"


def npy_bytes(header):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_loads_by_name_and_is_never_unpickled(tmp_path, save):
    arrays = {"a": normal(600, 500), "turned": normal(3, 5).T, "none": normal(0, 2), "one": 1.5}
    save(path := tmp_path / "arrays.npz", **arrays, objects=np.array([{}]))
    with qa.load(path) as file:
        assert list(file) == [*arrays, "objects"]
        for name, array in arrays.items():
            assert_same_bits(file[name], array)
        with pytest.raises(ValueError, match=r"'objects'.*not a number type"):
            file["objects"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damaged_byte_of_an_npz_is_refused_or_harmless(tmp_path, save):
    save(path := tmp_path / "x.npz", a=normal(8))
    data, refused = path.read_bytes(), 0
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x81]) + data[place + 1 :])
        try:
            with qa.load(path) as file:
                for array in file.values():
                    assert_same_bits(array, normal(8))
        except ValueError as error:
            assert "x.npz" in str(error)
            refused += 1
    assert refused > len(data) / 2


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': (), 'fortran_order': False, 'shape': (1,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (1000000000000,)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}",
        "{[]: 1}",
        "1+" * 4000 + "1",
        "-" * 9000 + "1",
        "(" * 9000,
    ],
    ids=lambda header: header[:12],
)
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_a_corrupt_npy_header_is_a_short_value_error(tmp_path, header, suffix):
    path, data = tmp_path / f"x.{suffix}", npy_bytes(header)
    path.write_bytes(data if suffix == "npy" else zipped("x.npy", data))
    with pytest.raises(ValueError, match=rf"x\.{suffix}.{{,200}}$"), qa.load(path) as file:
        file["x"]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("pytorch_model.bin", zipped("archive/data.pkl", pickle.dumps({})), "PyTorch"),
        ("old.pt", pickle.dumps({}, 2), "PyTorch"),
        ("model.onnx", b"\x08\x09\x12\x07pytorch", "ONNX"),
    ],
    ids=["zip", "pickle", "onnx"],
)
def test_other_programs_files_are_named_for_what_they_are(tmp_path, name, content, kind):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"'{name}' is named like .*{kind}.*safetensors"):
        qa.load(tmp_path)
    with pytest.raises(ValueError, match=f"it is an? {kind}.*safetensors"):
        qa.load(path.rename(tmp_path / "weights"))


def test_a_flipped_bit_in_a_safetensors_length_is_refused_cheaply(tmp_path):
    path = write_folder(tmp_path, {"a": normal(4)}) / "model.safetensors"
    with path.open("r+b") as file:
        file.seek(3)
        file.write(b"\4")
        file.truncate(1 << 27)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="does not end there"):
            qa.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["config.json", "quantize_config.json", INDEX])
@pytest.mark.parametrize("text", [b'{\n"a": 1,\n"b": oops}', b'{\n"a": 1,\n"b":"\xe9"}'])
def test_broken_json_names_its_line_and_column(tmp_path, name, text):
    write_folder(tmp_path, files.gptq()[0])
    (tmp_path / name).write_bytes(text)
    with pytest.raises(
        ValueError, match=f"{name} is not valid JSON.* line 3 column 6; correct it$"
    ):
        qa.load(tmp_path)


def test_floats_load_beside_a_broken_config(tmp_path):
    write_folder(tmp_path, {"a": normal(4)})
    (tmp_path / "config.json").write_text("{")
    with pytest.warns(UserWarning, match="line 1 column 2"):
        assert_same_bits(qa.load(tmp_path)["a"], normal(4))


def test_a_tensor_that_the_index_promises_is_not_lost_silently(tmp_path):
    write_folder(tmp_path, {"a": normal(4)})
    places = dict.fromkeys("ab", "model.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    with qa.load(tmp_path) as model:
        assert list(model) == ["a", "b"]
        with pytest.raises(ValueError, match=r"'b'.*no shard has it"):
            model["b"]


def test_one_file_is_preferred_to_an_index_left_from_its_source(tmp_path):
    write_folder(tmp_path, {"a": normal(4)})
    shard = "model-00001-of-00001.safetensors"
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"b": shard}}))
    assert list(qa.load(tmp_path)) == ["a"]
    files.save_file({"b": normal(4)}, tmp_path / shard)
    with pytest.warns(UserWarning, match="not the shards beside it"):
        assert list(qa.load(tmp_path)) == ["a"]


@needs_links
def test_an_open_model_knows_its_files_behind_links(tmp_path):
    real, links = write_folder(tmp_path / "real", {"a": normal(4)}, {}), tmp_path / "links"
    links.mkdir()
    for path in real.iterdir():
        (links / path.name).symlink_to(path)
    assert qa.load(links)._paths == {path.resolve() for path in real.iterdir()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_files_opened_before_a_fork_read_right_in_the_children(tmp_path):
    arrays = {str(i): np.full((16, 256), i, np.float32) for i in range(16)}
    write_folder(tmp_path, arrays)
    np.savez(tmp_path / "model.npz", **arrays)
    script = """
import os, sys, qarray
files = [qarray.load(path) for path in sys.argv[1:]]
for child in range(4):
    if not os.fork():
        names = [(step + 4 * child) % 16 for step in range(2000)]
        os._exit(any((file[str(i)] != i).any() for file in files for i in names))
sys.exit(any([os.wait()[1] for _ in range(4)]))"""
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True, timeout=120)


def test_reading_needs_no_positional_read_call(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)  # as on Windows
    assert_same_bits(qa.load(write_folder(tmp_path, {"a": normal(4)}))["a"], normal(4))
