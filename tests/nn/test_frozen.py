import pytest
import torch
from helpers import assert_all_close
from torch import nn

from halfstep.config.layers import AttentionContext
from halfstep.config.training import LoraConfig
from halfstep.nn.frozen import Adapter, FrozenMatmul
from halfstep.nn.transformer import SelfAttention
from halfstep.nn.weights import Linear, initialize

CONFIG = LoraConfig(rank=4, alpha=6)


def freeze(layer, adapted, precision, config=CONFIG):
    """Returns the stacked weights that the layer had."""
    initialize(layer, 0)
    weight = layer.packed_weight()[:, :, 0]
    layer.requires_grad_(False)
    for part in layer.packed_parts():
        part.weight = nn.Parameter(part.weight.to("meta"), requires_grad=False)
    for part in adapted:
        part.lora = Adapter(part, config.rank, torch.Generator().manual_seed(1))
        nn.init.normal_(part.lora.B, std=0.1, generator=torch.Generator().manual_seed(2))
    layer.frozen = FrozenMatmul(layer, config)
    layer.frozen.pack(weight, precision, torch.device("cpu"), torch.float32)
    return weight


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-3), ("int8", 2e-2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_output_and_the_gradients_are_those_of_the_merged_weight(precision, tolerance, dtype):
    torch.manual_seed(0)
    layer = SelfAttention(96, 2, AttentionContext(), 0.0, bias=True)
    weight = freeze(layer, [layer.query, layer.value], precision)
    query, value = layer.query.lora, layer.value.lora
    x, grad = torch.randn(70, 96, requires_grad=True), 1e-6 * torch.randn(70, 288)

    def with_gradients(out):
        return [out, *torch.autograd.grad(out, [x, query.A, query.B, value.A, value.B], grad.to(out))]

    change = 6 / 4 * torch.cat([query.B @ query.A, torch.zeros(96, 96), value.B @ value.A])
    expected = x @ (weight + change).T + layer.packed_bias()
    actual = layer.prepacked_for(x)(x.to(dtype))
    assert actual.dtype == dtype
    assert_all_close(with_gradients(actual), with_gradients(expected), tolerance + 6e-3 * (dtype != x.dtype))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_a_frozen_layer_saves_no_input_and_has_no_weight_left(precision):
    freeze(layer := Linear(64, 128), [], precision)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = layer(torch.randn(80, 64, requires_grad=True))
    assert out.requires_grad and saved == [] and list(layer.state_dict()) == ["bias"]


def test_dropout_applies_only_to_the_adapter_and_only_in_training():
    layer, x = Linear(8, 8), torch.randn(50, 8)
    freeze(layer, [layer], "fp32", LoraConfig(rank=2, dropout=0.5))
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))
    nn.init.zeros_(layer.lora.B)
    assert torch.equal(layer.train()(x), layer(x))
