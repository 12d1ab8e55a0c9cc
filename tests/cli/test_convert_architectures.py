"""What `qarray convert` writes, transformers loads: a tiny model of each kind."""

import json
import sys

import numpy as np
import pytest

import qarray as qa

from ..support.commands import quantized_names
from ..support.language_models import ARCHITECTURES, random_tokens, tiny_model, torch, transformers
from ..support.structure import on_reference  # noqa: F401

pytest.importorskip("compressed_tensors")

# The other tools' warnings are their own, and the command prints ours.
pytestmark = pytest.mark.filterwarnings("ignore", "always::UserWarning:qarray")
MIXTURES = "mixtral", "qwen2_moe"
UNLOADABLE = {
    "dinov2": "rule to split",
    "llama4_text": "a matrix for each expert",
    "gpt2": "no Linear layers",
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(kind):
        auto, model = tiny_model(kind)
        model.save_pretrained("in")
        return auto

    monkeypatch.chdir(tmp_path)
    return save


def assert_loads_as_its_decoded_weights(auto, folder):
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.compressor.decompress_model(model)
    decoded = {}
    for name, value in qa.load(folder).items():
        if isinstance(value, qa.QuantizedArray):
            value = value.dequantize(dtype=np.float32)
        decoded[name] = value
    qa.save("decoded", decoded, format="compressed-tensors", like=folder)
    got = model.state_dict()
    for name, want in auto.from_pretrained("decoded", dtype=torch.float32).state_dict().items():
        assert torch.equal(got[name].to(want.dtype), want), name


@pytest.mark.parametrize("scheme", ["int8_b32", "fp8_row"])  # one replaces `weight`, and one not
@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind not in UNLOADABLE])
def test_a_converted_model_loads_as_its_decoded_weights(saved, run, kind, scheme):
    auto = saved(kind)
    said = run("convert", "in", "out", "--scheme", scheme)
    assert "transformers" not in said
    assert ("vLLM cannot load FP8 experts" in said) == (scheme == "fp8_row" and kind in MIXTURES)
    assert len(quantized_names("out")) >= 3
    assert_loads_as_its_decoded_weights(auto, "out")


@pytest.mark.parametrize(
    ("kind", "pattern"), [("llava", "language_model"), ("vit", "intermediate"), ("bart", "fc1")]
)
def test_layers_left_out_stay_float_under_the_names_that_they_load_with(saved, run, kind, pattern):
    auto = saved(kind)
    run("convert", "in", "out", "--scheme", "int8_b32", "--tensors", pattern)
    assert_loads_as_its_decoded_weights(auto, "out")


def test_only_linear_layers_and_experts_are_quantized_but_not_routers_or_the_head(saved, run):
    saved("qwen2_moe")
    run("convert", "in", "out", "--scheme", "int8_b32")
    assert quantized_names("out") == {name for name in qa.load("in") if "_proj.weight" in name}


def test_a_model_loads_without_its_head_too(saved, run):
    saved("llama")
    run("convert", "in", "out", "--scheme", "int8_b32", "--tensors", "mlp")
    _, report = transformers.AutoModel.from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"]


def test_an_encoder_decoder_generates_without_being_called_first(saved, run):
    auto = saved("bart")
    run("convert", "in", "out", "--scheme", "nvfp4")
    options = {"min_new_tokens": 2, "max_new_tokens": 2}
    assert auto.from_pretrained("out").generate(random_tokens(1, 4), **options).shape == (1, 3)


@pytest.mark.parametrize(("kind", "reason"), UNLOADABLE.items())
def test_a_model_that_transformers_could_not_load_is_refused(saved, run, kind, reason):
    saved(kind)
    assert reason in run("convert", "in", "out", "--scheme", "fp8_row", status=1)
    run("convert", "in", "out", "--scheme", "fp8_row", "--format", "qarray")


@pytest.mark.parametrize(
    ("options", "gap"),
    [
        ("--scheme nvfp4", "drops the global scales of nvfp4 experts"),
        ("--scheme mxfp8", "cannot apply the block scales"),
        ("--scheme q8_0 --tensors attn", "in floats beside packed weights"),
    ],
)
def test_what_transformers_gets_wrong_in_experts_is_written_only_for_vllm(saved, run, options, gap):
    saved("mixtral")
    said = run("convert", "in", "out", *options.split(), status=1)
    assert gap in said and "--engine vllm" in said
    assert "warning" not in run("convert", "in", "out", *options.split(), "--engine", "vllm")


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "whisper", "bert", "bart"])
def test_without_transformers_names_decide_with_a_warning(saved, run, monkeypatch, kind):
    auto = saved(kind)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert "told by their names" in run("convert", "in", "out", "--scheme", "int8_b32")
    assert_loads_as_its_decoded_weights(auto, "out")


@pytest.mark.parametrize("architecture", ["OwnModel", "LlamaForCausalLM", "pipeline"])
def test_a_models_own_code_is_never_run(saved, run, tmp_path, architecture):
    saved("llama")
    (tmp_path / "in/own.py").write_text("open('ran', 'w').close()")
    config = json.loads((tmp_path / "in/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config |= {"architectures": [architecture], "attn_implementation": "no_such_attention"}
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    said = run("convert", "in", "out", "--scheme", "q8_0")
    assert ("cannot build" in said) == (architecture != "LlamaForCausalLM")
    assert not (tmp_path / "ran").exists()


def test_saving_asks_the_model_too(saved):
    auto = saved("whisper")
    arrays = dict(qa.load("in"))
    for name in [name for name in arrays if name.endswith("fc1.weight")]:
        arrays[name] = qa.quantize(arrays[name], "int8_b32")
    qa.save("out", arrays, format="compressed-tensors", like="in")
    assert_loads_as_its_decoded_weights(auto, "out")
    tied = "model.decoder.embed_tokens.weight"
    arrays[tied] = qa.quantize(arrays[tied], "int8_b32")
    with pytest.raises(ValueError, match=r"embed_tokens.*tied"):
        qa.save("out", arrays, format="compressed-tensors")
