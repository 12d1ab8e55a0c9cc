"""A search with no importance goes by the norm before each layer."""

import sys

import pytest

import qarray as qa

from ..support.helpers import assert_same_array
from ..support.saved_models import deep, save_folder, save_gguf
from .test_one_plan import assert_same_layers

# isort: split
from qarray.interop.torch import load_model, quantize_model

pytestmark = pytest.mark.usefixtures("here")
BLOCK = "model.layers.1."


def searched(weight, norm=None, less_one=False, scheme="iq4_nl"):
    importance = None
    if norm is not None:
        bias = getattr(norm, "bias", None)
        squares = (norm.weight.double() + less_one) ** 2 + (
            0 if bias is None else bias.double() ** 2
        )
        importance = (squares / squares.max()).float().detach()
    return qa.quantize(weight.detach(), scheme, method="search", importance=importance)


@pytest.mark.parametrize(
    ("kind", "layer", "norm"),
    [
        ("llama", BLOCK + "self_attn.k_proj", BLOCK + "input_layernorm"),
        ("llama", BLOCK + "mlp.up_proj", BLOCK + "post_attention_layernorm"),
        ("llama", BLOCK + "mlp.down_proj", None),
        ("llama", "lm_head", "model.norm"),
        ("gemma2", BLOCK + "mlp.gate_proj", BLOCK + "pre_feedforward_layernorm"),
        ("olmo2", BLOCK + "mlp.gate_proj", None),  # its norms follow its layers
        ("gpt2", "transformer.h.1.mlp.c_fc", "transformer.h.1.ln_2"),
        ("gpt2", "transformer.wte", "transformer.ln_f"),
    ],
)
def test_each_layer_takes_its_own_norm_live_and_from_files(monkeypatch, kind, layer, norm):
    save_folder(model := deep(kind, 2), "in")
    weight = model.get_submodule(layer).weight
    weight = weight.T if "c_fc" in layer else weight
    want = searched(weight, norm and model.get_submodule(norm), kind == "gemma2")
    assert (want.codes() != searched(weight).codes()).any() == bool(norm)
    quantize_model(model, "iq4_nl", layers=".*")
    assert_same_array(model.get_submodule(layer).weight.unshuffle(), want)

    qa.convert("in", "out", "iq4_nl", embeddings=True, format="qarray")
    assert_same_layers(load_model("out"), model)
    monkeypatch.setitem(sys.modules, "transformers", None)
    qa.convert("in", "named.safetensors", "iq4_nl", embeddings=True)
    with qa.load("named.safetensors") as named, qa.load("out") as asked:
        assert_same_array(named[f"{layer}.weight"], asked[f"{layer}.weight"])


def test_experts_take_the_norm_before_them():
    save_folder(model := deep("mixtral", 1), "in")
    block = model.model.layers[0]
    want = searched(block.mlp.experts.gate_up_proj, block.post_attention_layernorm)
    qa.convert("in", "out", "iq4_nl", format="qarray")
    assert_same_layers(load_model("out"), quantize_model(model, "iq4_nl"))
    assert_same_array(block.mlp.experts.gate_up_proj.unshuffle(), want)


def test_a_mix_searches_in_its_narrower_types_and_a_tied_table_takes_the_last_norm():
    body = (model := deep("gpt2", 1)).transformer
    qa.convert(save_gguf(model, "in.gguf"), "out.gguf", "q4_k_m")
    with qa.load("out.gguf") as saved:
        assert_same_array(
            saved["token_embd.weight"], searched(body.wte.weight, body.ln_f, scheme="q8_0")
        )
        want = searched(body.h[0].mlp.c_fc.weight.T, body.h[0].ln_2, scheme="q5_0")
        assert_same_array(saved["blk.0.ffn_up.weight"], want)


def test_a_scheme_that_does_not_search_and_a_norm_of_zeros_change_nothing():
    for scheme, factor in ("q4_0", 1), ("iq4_nl", 0):
        block = (model := deep("llama", 1)).model.layers[0]
        block.input_layernorm.weight.data *= factor
        want = qa.quantize(block.self_attn.q_proj.weight.detach(), scheme)
        quantize_model(model, scheme)
        assert_same_array(block.self_attn.q_proj.weight.unshuffle(), want)
