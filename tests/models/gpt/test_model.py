"""The network, against fp64 and formulas."""

import functools

import pytest
import torch
from helpers import assert_all_close, relative_error

from halfstep.kernels.layout import PackedLayout
from halfstep.models.gpt import model as gpt
from halfstep.models.gpt.config import GptConfig
from halfstep.models.gpt.model import ForwardContext, forward_flops
from halfstep.models.gpt.weights import InitialWeights, load_weights, meta_model

MODERN = {"positions": "rotary", "norm": "rms", "activation": "swiglu", "groups": 2, "tie_embeddings": False}
TOKENS = torch.randint(50, [48], generator=torch.Generator().manual_seed(0))


def network(**settings):
    config = GptConfig(**{"layers": 2, "width": 32, "heads": 4, "context": 48, "deviation": 0.2, **settings})
    return load_weights(meta_model(config, 50), InitialWeights(config, 50, seed=0))


def context_of(model, lengths=(24, 24), dtype=torch.float32, seed=0):
    layout = PackedLayout(lengths)
    return ForwardContext(model.config, layout, layout.positions(TOKENS), dtype, seed)


def loss_and_gradients(model, context):
    loss = model(TOKENS, context, TOKENS.roll(-1))
    return [loss, torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])]


@pytest.mark.parametrize("lengths", [(24, 24), (5, 1, 42)])
@pytest.mark.parametrize("settings", [{}, {**MODERN, "rotary": {"share": 0.5}}])
def test_every_precision_agrees_with_fp64(settings, lengths):
    model = network(**settings).double()
    expected = loss_and_gradients(model, context_of(model, lengths, torch.float64))
    for dtype, tolerance in {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}.items():
        for is_exact in (True, False):
            model = network(**settings, fp32_residuals=is_exact)
            context = context_of(model, lengths, dtype)
            assert_all_close(loss_and_gradients(model, context), expected, tolerance)
            stream = model.blocks[0](model.embedding(TOKENS, context), context)
            assert stream.dtype == (torch.float32 if is_exact else dtype)


def test_padding_the_vocabulary_changes_nothing():
    unpadded, padded = (network(vocabulary_multiple=multiple) for multiple in (1, 128))
    assert len(padded.embedding.tokens.weight) == 128 and padded(TOKENS, context_of(padded)).shape == (48, 50)
    losses = [model(TOKENS, context_of(model), TOKENS) for model in (unpadded, padded)]
    assert relative_error(*losses) < 1e-6


def test_layers_that_write_to_the_stream_start_smaller():
    for is_scaled, expected in {True: 0.2 / 4, False: 0.2}.items():
        block = network(layers=8, scaled_init=is_scaled).blocks[3]
        deviations = [
            part.weight.std().item()
            for part in (block.attention.out, block.feed_forward.out, block.attention.qkv)
        ]
        assert deviations == pytest.approx([expected, expected, 0.2], rel=0.1)


def test_dropout_follows_the_seed_and_the_block_alone():
    model = network(dropout=0.2, attention_dropout=0.2, activation_dropout=0.2)
    model.blocks[1].load_state_dict(model.blocks[0].state_dict())
    stream = torch.randn(48, 32)
    first, other_block, other_seed, again = (
        model.blocks[block](stream, context_of(model, seed=seed))
        for block, seed in [(0, 0), (1, 0), (0, 1), (0, 0)]
    )
    assert (
        torch.equal(first, again)
        and not torch.equal(first, other_block)
        and not torch.equal(first, other_seed)
    )


def test_the_bias_of_the_keys_gets_no_noise_as_gradient():
    model = network()
    model(TOKENS, context_of(model), TOKENS).backward()
    grouped_to_qkv = model.blocks[0].attention.qkv.bias.grad.view(4, 3, 8).abs().sum((0, 2))
    assert (grouped_to_qkv > 0).tolist() == [True, False, True]


@pytest.mark.parametrize(("b", "s", "layers", "h"), [(4, 512, 12, 768), (1536, 2048, 96, 12288)])
def test_flops_equal_megatrons_formula(b, s, layers, h):
    formula = 72 * b * s * layers * h**2 * (1 + s / (6 * h) + 50304 / (12 * layers * h))
    assert 3 * forward_flops(GptConfig(layers=layers, width=h), 50257, b, s) == pytest.approx(
        formula, rel=1e-12
    )


def test_flops_count_every_matrix_of_other_shapes():
    model = network(**MODERN, head_size=6, feed_forward=40)
    matrices = sum(
        each.numel() for name, each in model.named_parameters() if each.ndim == 2 and "embedding" not in name
    )
    assert forward_flops(model.config, 50, 3, 10) == 2 * 30 * (matrices + 2 * 2 * 10 * 4 * 6)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"window": 5, "qk_norm": True}])
def test_one_compiled_graph_serves_all_blocks_and_keeps_documents_apart(monkeypatch, settings):
    graphs = []
    backend = functools.partial(
        torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    monkeypatch.setattr(gpt, "_compiled_block", lambda: backend(gpt.Block.compute))
    model = network(**MODERN, **settings)
    for lengths in [(5, 19, 24), (24, 1, 2, 21)]:
        expected = loss_and_gradients(model, context := context_of(model, lengths))
        context.compile_for(24)
        assert_all_close(loss_and_gradients(model, context), expected, 1e-5)
    assert len(graphs) == 1
