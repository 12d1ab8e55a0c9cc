"""Tiny random models of transformers, which need no download."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY = 96


def tiny_llama(seed=0, tied=True):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=64, tie_word_embeddings=tied,
        initializer_range=0.1,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


def tiny_gpt2(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2, n_positions=64,
        bos_token_id=0, eos_token_id=0, initializer_range=0.1,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a lost bias
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def random_tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


_SIZES = {
    "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2,
}  # fmt: skip
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _SIZES | _TOKENS | {"num_key_value_heads": 2, "max_position_embeddings": 64}
_IMAGE = _SIZES | {"image_size": 28, "patch_size": 14}
_BOTH = _TOKENS | {"d_model": 64, "decoder_start_token_id": 1}
for _side in "encoder", "decoder":
    _BOTH |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 64}
_TOWERS = {"text_config": _TEXT, "vision_config": _IMAGE}
_EXPERTS = _TEXT | {"num_local_experts": 2, "num_experts_per_tok": 2}
# The real tower's 3420 columns are no whole number of blocks either.
_QWEN_TOWER = {
    "depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 64, "intermediate_size": 108,
}  # fmt: skip
_QWEN_TEXT = _TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
_QWEN_EXPERTS = {
    "num_experts": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
}  # fmt: skip
ARCHITECTURES = {
    "llama": ("ForCausalLM", _TEXT),
    "gpt2": ("ForCausalLM", _TEXT),
    "gpt_neox": ("ForCausalLM", _TEXT),
    "falcon": ("ForCausalLM", _TEXT),
    "mamba": ("ForCausalLM", _TEXT),
    "mamba2": ("ForCausalLM", _TEXT | {"num_heads": 2, "n_groups": 1, "num_hidden_layers": 2}),
    "bert": ("ForMaskedLM", _TEXT),
    "nomic_bert": ("", _TEXT),
    "t5": ("ForSeq2SeqLM", _TOKENS | {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}),
    "bart": ("ForSeq2SeqLM", _BOTH),
    "whisper": ("ForSpeechSeq2Seq", _BOTH),
    "wav2vec2": ("ForCTC", _TEXT | {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10]}),
    "vit": ("ForImageClassification", _IMAGE),
    "dinov2": ("", _IMAGE),
    "siglip": ("", _TOWERS),
    "llava": ("ForImageTextToText", _TOWERS),
    "qwen2_5_vl": ("ForImageTextToText", {"text_config": _QWEN_TEXT, "vision_config": _QWEN_TOWER}),
    "mixtral": ("ForCausalLM", _EXPERTS),
    "qwen2_moe": ("ForCausalLM", _EXPERTS | _QWEN_EXPERTS),
    "gpt_oss": ("ForCausalLM", _EXPERTS),
    "llama4_text": ("ForCausalLM", _EXPERTS | {"intermediate_size_mlp": 64}),
}


def tiny_model(kind):
    """The Auto class that loads one of `ARCHITECTURES`, and a model of it."""
    task, fields = ARCHITECTURES[kind]
    auto = getattr(transformers, f"AutoModel{task}")
    torch.manual_seed(0)
    return auto, auto.from_config(transformers.AutoConfig.for_model(kind, **copy.deepcopy(fields)))


@torch.no_grad()
def outputs(model):
    """Its first output in float32, on fixed inputs of whichever kinds it takes."""
    kind, tokens = model.config.model_type, random_tokens(2, 6)

    def values(*shape):
        return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)

    inputs = {
        "vit": lambda: {"pixel_values": values(2, 3, 28, 28)},
        "dinov2": lambda: {"pixel_values": values(2, 3, 28, 28)},
        "siglip": lambda: {"pixel_values": values(2, 3, 28, 28), "input_ids": tokens},
        "wav2vec2": lambda: {"input_values": values(2, 200)},
        "whisper": lambda: {"input_features": values(1, 80, 3000)},
    }.get(kind, lambda: {"input_ids": tokens})()
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:1] if kind == "whisper" else tokens
    result = model(**inputs)
    return (result.image_embeds if kind == "siglip" else result[0]).float()
