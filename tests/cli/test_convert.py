"""`qarray inspect`, `qarray convert`, and the compressed-tensors folders that `save` writes."""

import json
import os
import signal
import tracemalloc

import gguf
import numpy as np
import pytest

import qarray as qa
from qarray._cli import convert_plan, main
from qarray._files import writing as targets

from ..support import foreign_files as files
from ..support.foreign_files import random_blocks, write_folder, write_gguf
from ..support.helpers import BFLOAT16, assert_same_array, assert_same_bits, normal, varied
from ..support.structure import on_reference  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("on_reference"),
    pytest.mark.filterwarnings("always::UserWarning:qarray"),  # the command prints them
]

CONFIG = {
    "model_type": "llama", "vocab_size": 16, "hidden_size": 128, "intermediate_size": 256,
    "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True,
    "dtype": "bfloat16",
}  # fmt: skip
LAYER = "model.layers.0."
SHAPES = {
    **{f"{LAYER}self_attn.{x}_proj.weight": (128, 128) for x in "qkvo"},
    **{f"{LAYER}mlp.{x}_proj.weight": (256, 128) for x in ("gate", "up")},
    f"{LAYER}mlp.down_proj.weight": (128, 256),
    "model.embed_tokens.weight": (16, 128),
    **{f"{LAYER}{x}_layernorm.weight": (128,) for x in ("input", "post_attention")},
    "model.norm.weight": (128,),
}
WEIGHTS = {
    k: varied(*shape, seed=n).astype(BFLOAT16) for n, (k, shape) in enumerate(SHAPES.items())
}
LINEAR = [name for name in SHAPES if "proj" in name]
DOWN = LINEAR[-1]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_folder(tmp_path / "model", WEIGHTS, CONFIG)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        got = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert got == status, err
        return out + err

    return command


def quantized_names(path):
    return {name for name, value in qa.load(path).items() if isinstance(value, qa.QuantizedArray)}


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.filterwarnings("ignore")  # the other tools' own
@pytest.mark.parametrize(
    "schemes",
    [
        ["nvfp4"], ["mxfp4"], ["fp8_row"], ["fp8_tensor"], ["fp8_block"], ["int4_g128"],
        [qa.Scheme("int4", block=32, scale="bfloat16", affine="zero_point")],
        ["nvfp4", "fp8_row", qa.Scheme("int3", block=-1)],
    ],
    ids=str,
)  # fmt: skip
def test_transformers_loads_a_saved_folder(model, schemes, monkeypatch):
    import torch
    import transformers

    monkeypatch.setattr(targets, "SHARD_BYTES", 40_000)
    arrays = dict(WEIGHTS)
    for number, name in enumerate(LINEAR):
        arrays[name] = qa.quantize(WEIGHTS[name], schemes[number % len(schemes)])
    qa.save("out", arrays, format="compressed-tensors", like=model)
    assert os.path.exists("out/model.safetensors.index.json")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    loaded.hf_quantizer.compressor.decompress_model(loaded)
    theirs, ours = loaded.state_dict(), qa.load("out")
    for name in LINEAR:
        dtype = BFLOAT16 if theirs[name].dtype == torch.bfloat16 else np.float32
        want = arrays[name].dequantize(dtype=dtype)
        assert_same_bits(theirs[name].float().numpy(), want.astype(np.float32))
        assert_same_bits(ours[name].dequantize(dtype=dtype), want)
        assert_same_bits(ours[name].words, arrays[name].words)


@pytest.mark.filterwarnings("ignore")
def test_gpt_oss_experts_decode_as_in_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, _, _ = files.gpt_oss()
    want = convert_moe_packed_tensors(*map(torch.tensor, tensors.values())).float().numpy()
    got = qa.load(write_folder(tmp_path, tensors))["m.weight"].dequantize()
    assert_same_bits(got.astype(np.float32), want)


@pytest.mark.filterwarnings("ignore")
def test_a_converted_model_runs_in_transformers_as_its_decoded_weights_do(model, run):
    import torch
    import transformers

    run("convert", model, "out", "--scheme", "nvfp4", "--method", "search")
    decoded = {name: np.asarray(value) for name, value in qa.load("out").items()}
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.arange(8)[None]).logits
        for folder in (write_folder(model, decoded), "out")
    )
    assert ours.abs().max() > 0 and torch.equal(ours, theirs)


def test_what_compressed_tensors_cannot_hold_is_refused_unwritten(model):
    before, x = tree(model.parent), normal(4, 96)
    for arrays, options, message in [
        ({"a.weight": qa.quantize(x, "nf4")}, {}, "cannot hold nf4"),
        ({"a.weight": qa.quantize(x, "int4_g128")}, {}, "128 does not divide 96"),
        ({"a": qa.quantize(x, "nvfp4")}, {}, "named"),
        ({"a.weight": qa.quantize(x, "nvfp4"), "a.weight_scale": x}, {}, "is taken"),
        ({"a": x}, {"like": model.parent}, "like="),
        ({"a": x}, {"format": "compressed"}, "did you mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            qa.save("out", arrays, **{"format": "compressed-tensors", **options})
    assert tree(model.parent) == before


def test_a_folder_keeps_its_config_and_fused_layers_share_a_global_scale(model, run):
    assert "7 of 11 tensors" in run("convert", model, "out", "--scheme", "nvfp4")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    config = json.loads((model.parent / "out/config.json").read_text())
    assert config.pop("quantization_config")["ignore"] == ["lm_head", "model.embed_tokens"]
    assert config == CONFIG
    out = qa.load("out")
    for group in LINEAR[:3], LINEAR[3:4], LINEAR[4:6], LINEAR[6:]:
        whole = qa.quantize(np.concatenate([WEIGHTS[name] for name in group]), "nvfp4")
        assert_same_bits(np.concatenate([out[name].words for name in group]), whole.words)
        assert len({float(out[name].global_scale) for name in group}) == 1
    for name in WEIGHTS.keys() - LINEAR:
        assert_same_bits(out[name], WEIGHTS[name])


@pytest.mark.parametrize("target", [["out.safetensors"], ["out", "--format", "qarray"]])
def test_method_importance_and_filters_reach_quantize(model, run, target):
    importance = np.abs(varied(256)) ** 4
    qa.save("importance.safetensors", {DOWN: importance})
    convert = "convert", model, *target, "--scheme", "nf4", "--overwrite"
    said = run(*convert, "--importance", "importance.safetensors", "--tensors", "mlp")
    assert "--importance lacks 2 weights" in said
    assert quantized_names(target[0]) == set(LINEAR[4:])
    want = qa.quantize(WEIGHTS[DOWN], "nf4", importance=importance)
    assert_same_array(qa.load(target[0])[DOWN], want)
    run(*convert, "--method", "search", "--embeddings")
    assert quantized_names(target[0]) == {*LINEAR, "model.embed_tokens.weight"}
    assert_same_array(qa.load(target[0])[DOWN], qa.quantize(WEIGHTS[DOWN], "nf4", method="search"))


def test_gguf_keeps_its_metadata_and_the_tensors_left_alone(model, run):
    def describe(writer):
        writer.add_token_list(["<s>", "é", ""])
        writer.add_token_scores([0.5, -1.0, 2.0])
        writer.add_file_type(1)
        writer.add_custom_alignment(64)

    tensors = {
        "token_embd.weight": ("IQ2_XS", random_blocks("IQ2_XS", 2, 256)),
        "output.weight": ("Q6_K", random_blocks("Q6_K", 2, 256)),
        "blk.0.attn_output.weight": varied(3, 96).astype(np.float16),
        "blk.0.ffn_gate_inp.weight": normal(2, 32),
        "blk.0.ffn_up.weight": normal(2, 40),
    }
    said = run("convert", write_gguf("in.gguf", tensors, describe), "out.gguf", "--scheme", "q4_0")
    assert "1 matrices are not converted" in said
    old, new = gguf.GGUFReader("in.gguf"), gguf.GGUFReader("out.gguf")
    changed = {key for key, f in old.fields.items() if f.contents() != new.fields[key].contents()}
    assert changed == {"GGUF.kv_count", "general.file_type"}
    assert new.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    for before, after in zip(old.tensors, new.tensors, strict=True):
        if "attn" in before.name:
            want = qa.quantize(before.data, "q4_0").dequantize(dtype=np.float32)
            assert_same_bits(gguf.dequantize(after.data, after.tensor_type), want)
        else:
            assert_same_bits(after.data, before.data)
    assert "will not run it" in run("convert", model, "bare.gguf", "--scheme", "q8_0")


def test_a_quantized_source_is_repacked_if_it_can_be(model, run):
    tensors, _, values = files.nvfp4(False)
    write_folder(model, tensors, {"quantization_config": {"quant_method": "modelopt"}})
    assert "already" not in run("convert", model, "same.safetensors", "--scheme", "nvfp4")
    assert_same_bits(qa.load("same.safetensors")["m.weight"].dequantize(), values)
    assert "already quantized" in run("convert", model, "other", "--scheme", "fp8_row")
    assert_same_array(qa.load("other")["m.weight"], qa.quantize(values, "fp8_row"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out --scheme cb4", "cannot hold cb4"),
        ("out.gguf --scheme nvfp4", "q4_0"),
        ("out --scheme nvpf4", "did you mean 'nvfp4'"),
        ("out --scheme nvfp4 --tensors nothing", "no tensor can be converted"),
        ("out --scheme nvfp4 --embeddings", "--embeddings needs"),
        ("out.gguf --scheme q4_0 --format qarray", "does not suit"),
        ("out --scheme nvfp4 --importance short.safetensors", "3 weights for 256"),
        ("out --scheme nvfp4 --importance negative.safetensors", "not negative"),
        ("out --scheme nvfp4 --importance other.safetensors", "none of the weights"),
        ("out --scheme nvfp4 --importance other.safetensors --method peak", "drop one"),
        ("nowhere/out --scheme nvfp4", "No such folder"),
        ("other.safetensors --scheme nvfp4", "--overwrite"),
        ("notes --scheme nvfp4", "--overwrite"),
        ("notes --scheme nvfp4 --overwrite", "'thesis.txt'"),
        ("model --scheme nvfp4 --overwrite", "destroy the source"),
        ("model/model.safetensors --scheme nvfp4 --overwrite", "destroy the source"),
    ],
)
def test_a_mistake_changes_nothing(model, run, arguments, message):
    qa.save("short.safetensors", {DOWN: np.ones(3)})
    qa.save("negative.safetensors", {DOWN: -np.ones(256)})
    qa.save("other.safetensors", {"x": np.ones(3)})
    os.mkdir("notes")
    (model.parent / "notes/thesis.txt").write_text("mine")
    before = tree(model.parent)
    assert message in run("convert", model, *arguments.split(), status=1)
    assert tree(model.parent) == before


@pytest.mark.parametrize("target", ["out", "out.gguf", "out.safetensors"])
def test_a_failure_or_a_kill_halfway_leaves_the_old_target(model, run, target, monkeypatch):
    convert = "convert", model, target, "--scheme", "q4_0", "--overwrite"
    run(*convert)
    write_folder(model, {**WEIGHTS, DOWN: np.full(SHAPES[DOWN], np.nan, BFLOAT16)})
    before = tree(model.parent)
    assert f"tensor {DOWN!r}: x holds nan" in run(*convert, status=1)
    monkeypatch.setattr(
        convert_plan, "quantize", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    run(*convert, status=130)
    assert tree(model.parent) == before


@pytest.mark.parametrize("target", ["out", "out.gguf", "out.safetensors"])
def test_converting_holds_one_tensor_at_a_time(model, run, target):
    big = normal(256, 1024)
    write_folder(model, {DOWN: normal(2, 32), **{f"norm{n}": big for n in range(8)}})
    tracemalloc.start()
    try:
        run("convert", model, target, "--scheme", "q4_0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert big.nbytes < peak < 2 * big.nbytes


def test_inspect_tells_stored_bits_from_loaded_bits_and_keeps_names_text(tmp_path, run):
    name = "\x1b[2J<b>\n"
    tensors = {name: ("Q4_K", random_blocks("Q4_K", 2, 256)), "norm": normal(512)}
    tensors["iq\a"] = "IQ2_XS", random_blocks("IQ2_XS", 256)
    path = write_gguf(tmp_path / "a.gguf", tensors)
    text = run("inspect", path)
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert rows[2] == r"\x1b[2J<b>\n 2 x 256 Q4_K uint4/32 float32 offset 4.50 6.00"
    assert rows[5] == "total 1,024 18.25 19.00"
    assert "IQ2_XS is not supported" in rows[-1]
    assert text.replace("\n", "").isprintable() and repr(qa.load(path)).isprintable()
    report = json.loads(run("inspect", path, "--json", "--tensors", "<b>"))
    assert list(report["tensors"]) == [name]
    assert (report["file_bytes"], report["nbytes"]) == (288, qa.load(path)[name].nbytes)
    assert "no tensor matches" in run("inspect", path, "--tensors", "zzz", status=1)
