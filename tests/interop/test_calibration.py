"""`quantize_model(calibration=)`, against Hessians that are gathered here the slow way."""

import copy
import weakref
from collections import Counter

import numpy as np
import pytest

import qarray as qa

from ..support.helpers import assert_same_array
from ..support.language_models import ARCHITECTURES, random_tokens, tiny_model, torch, transformers

# isort: split
from qarray._models.calibration import hessians as _calibration
from qarray.interop.torch import QuantizedLinear, quantize_model

nn = torch.nn
BATCHES = [random_tokens(4, 24, seed=seed) for seed in (1, 2)]


def deep(kind, layers=3, **fields):
    torch.manual_seed(0)
    fields = (
        ARCHITECTURES[kind][1] | {"num_hidden_layers": layers, "initializer_range": 0.1} | fields
    )
    config = transformers.AutoConfig.for_model(kind, **fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture
def sums(monkeypatch):
    """The `X.T @ X` that was made for each layer's name."""
    found, original = {}, _calibration._Sum.hessian

    def hessian(self):
        found[self._name] = self._total.clone()
        return original(self)

    monkeypatch.setattr(_calibration._Sum, "hessian", hessian)
    return found


@torch.no_grad()
def inputs_of(model, name, batches):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        for batch in batches:
            model(**batch) if isinstance(batch, dict) else model(batch)
    return torch.cat(seen)


def assert_is_sum_of(got, rows, first=None):
    rows = rows.reshape(-1, rows.shape[-1]).double()
    want = rows.T @ rows + (0 if first is None else 99 * first.double().T @ first.double())
    assert (got - want).norm() <= 1e-5 * want.norm()


def test_each_block_sees_the_quantized_blocks_before_it(sums):
    model, float_model = deep("llama"), deep("llama")
    quantize_model(model, "q4_0", calibration=iter(BATCHES))
    # q, k and v share a sum, and so do gate and up.
    assert Counter(name.split(".")[-1] for name in sums) == dict.fromkeys(
        ("q_proj", "o_proj", "gate_proj", "down_proj"), 3
    )
    weight = float_model.model.layers[2].self_attn.v_proj.weight
    hessian = sums["model.layers.2.self_attn.q_proj"][0]
    got = model.model.layers[2].self_attn.v_proj.weight.unshuffle()
    assert_same_array(got, qa.quantize(weight, "q4_0", hessian=hessian))

    model.model.layers[2] = float_model.model.layers[2]
    x = inputs_of(model, "model.layers.2.self_attn.q_proj", BATCHES)
    assert_is_sum_of(hessian, x, first=x[:, 0])
    down = "model.layers.2.mlp.down_proj"
    assert_is_sum_of(sums[down], inputs_of(model, down, BATCHES))


def test_blocks_run_twice_and_only_one_has_hessians(monkeypatch):
    model, runs, alive, most = deep("llama", 6), Counter(), weakref.WeakSet(), []
    for index, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, index=index: runs.update([index]))
    original = _calibration.Hessian

    def counted(*arguments):
        alive.add(made := original(*arguments))
        most.append(len(alive))
        return made

    monkeypatch.setattr(_calibration, "Hessian", counted)
    quantize_model(model, "q4_0", calibration=BATCHES * 3)
    assert max(runs.values()) <= 2 * 6 + 2  # and twice to find the blocks
    assert max(most) <= 2


def test_padding_does_not_count(sums):
    mask = (torch.arange(24) >= torch.tensor([[0], [5], [9], [0]])).long()
    batches, model = [{"input_ids": BATCHES[0], "attention_mask": mask}], deep("llama", 1)
    x = inputs_of(model, name := "model.layers.0.self_attn.q_proj", batches)
    quantize_model(model, "q4_0", calibration=batches)
    assert_is_sum_of(sums[name], x[mask > 0], first=x[range(4), [0, 5, 9, 0]])


@torch.no_grad()
def error(model, quantized, batches):
    pairs = ((model(**batch)[0], quantized(**batch)[0]) for batch in batches)
    return sum((a - b).square().sum().item() for a, b in pairs)


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral", "gpt_oss", "llama4_text", "t5", "bert"])
def test_feedback_beats_the_search_in_any_architecture(kind):
    batches = [{"input_ids": tokens} for tokens in BATCHES]
    if kind == "t5":
        batches = [batch | {"decoder_input_ids": batch["input_ids"]} for batch in batches]
    model = tiny_model(kind)[1].eval() if kind in ("t5", "bert") else deep(kind, 2)
    searched, fed = (
        quantize_model(copy.deepcopy(model), "q4_0", **options)
        for options in ({"method": "search"}, {"calibration": batches})
    )
    assert repr(fed) == repr(searched)
    assert error(model, fed, batches) < 0.9 * error(model, searched, batches)


def test_each_expert_has_its_own_hessian_for_its_own_inputs(sums):
    model = deep("mixtral", 1, num_local_experts=3)
    experts, seen = copy.deepcopy(model.model.layers[0].mlp.experts), []
    with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, a: seen.append(a)):
        model(BATCHES[0])
    quantize_model(model, "q4_0", calibration=BATCHES[:1])
    (x, chosen, _), hessians = seen[0], sums["model.layers.0.mlp.experts.down_proj"]
    got = model.model.layers[0].mlp.experts.down_proj.weight.unshuffle()
    for expert, hessian in enumerate(hessians):
        gate, up = (x[(chosen == expert).any(1)] @ experts.gate_up_proj[expert].T).chunk(2, -1)
        assert_is_sum_of(hessian, nn.functional.silu(gate) * up)
        assert_same_array(
            got[expert], qa.quantize(experts.down_proj[expert], "q4_0", hessian=hessian)
        )


class Tangled(nn.Module):
    """Its blocks feed more than the next, one layer runs twice, and one never does."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.twice, self.idle = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        outputs = [x]
        for block in self.blocks:
            outputs.append(block(sum(outputs)))
        return self.twice(self.twice(outputs[-1]).relu())


def test_any_module_gets_its_true_inputs(sums):
    model, batches = Tangled(), [torch.randn(50, 32)]
    floats = copy.deepcopy(model)
    with pytest.warns(RuntimeWarning, match="1 of 6 layers, such as 'idle', never ran"):
        quantize_model(model, "q4_0", calibration=batches)
    assert isinstance(model.idle, QuantizedLinear)
    assert_is_sum_of(sums["blocks.3"], inputs_of(model, "blocks.3", batches))
    model.twice = floats.twice
    assert_is_sum_of(sums["twice"], inputs_of(model, "twice", batches))


def test_blocks_that_work_in_place_or_take_a_fused_path(sums):
    layers = [each for _ in range(3) for each in (nn.Linear(32, 32), nn.SiLU(inplace=True))]
    encoder = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    model, batches = nn.Sequential(*layers, encoder).eval(), [torch.randn(2, 20, 32)]
    quantize_model(model, "q4_0", calibration=batches)
    for name in "4", "6.linear1":
        assert_is_sum_of(sums[name], inputs_of(model, name, batches))


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_fault_leaves_the_model_unchanged(fault):
    model, calls = deep("mixtral").train(), iter(range(3))
    before = {name: (type(m), set(vars(m)), m.training) for name, m in model.named_modules()}
    logits = model(BATCHES[0]).logits

    def failing(*_):
        if next(calls, None) is None:
            raise fault

    hook = model.model.layers[2].mlp.register_forward_hook(failing)
    with hook, pytest.raises(fault):
        quantize_model(model, "q4_0", calibration=BATCHES)
    assert before == {
        name: (type(m), set(vars(m)), m.training) for name, m in model.named_modules()
    }
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.equal(model(BATCHES[0]).logits, logits)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": torch.ones(3, 32)}, TypeError, r"one Tensor.*pass \[calibration\]"),
        ({"calibration": "some text"}, TypeError, "tokenize it"),
        (
            {"calibration": [torch.full((3, 32), np.nan)]},
            ValueError,
            "inputs of '0' are not finite",
        ),
        ({"calibration": [torch.ones(3, 32)], "importance": {}}, ValueError, "drop importance"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        quantize_model(nn.Sequential(nn.Linear(32, 4)), "q4_0", **options)
