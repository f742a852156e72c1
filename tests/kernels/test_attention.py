import pytest
import torch
from helpers import assert_all_close, relative_error, with_gradients
from hypothesis import example, given
from hypothesis import strategies as st

from halfstep.config.layers import AttentionContext
from halfstep.kernels import backend
from halfstep.kernels.attention import RelativePositions, attention
from halfstep.kernels.layout import PackedLayout

LENGTHS = st.lists(st.integers(1, 130), min_size=1, max_size=6).map(lambda lengths: [*lengths, 3])
LIMITS = st.one_of(st.none(), st.integers(1, 60))
CONTEXTS = st.builds(AttentionContext, left=LIMITS, right=LIMITS, chunk=st.sampled_from([1, 1, 5]))
SHAPES = st.sampled_from([(1, 3), (2, 16), (4, 44), (2, 70)])


def inputs_for(lengths, heads, size, is_relative):
    torch.manual_seed(0)
    relative = [torch.randn(2 * max(lengths) - 1, heads * size), torch.randn(2, heads, size)]
    return [torch.randn(sum(lengths), 3 * heads * size), *relative[: 2 * is_relative]]


def attending(lengths, heads, context, rate=0.0):
    def run(qkv, *relative):
        torch.manual_seed(1)
        return attention(
            qkv,
            PackedLayout(lengths),
            heads,
            context,
            RelativePositions(*relative) if relative else None,
            rate,
        )

    return run


@pytest.mark.slow
@given(LENGTHS, SHAPES, CONTEXTS, st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
@example([400, 49, 48], (2, 44), AttentionContext(), True, torch.float32)
def test_kernel_equals_its_reference(build, terms, lengths, shape, context, is_relative, dtype):
    inputs, run = inputs_for(lengths, *shape, is_relative), attending(lengths, shape[0], context)
    inputs[0] = inputs[0].to(dtype)
    expected = with_gradients(run, *(tensor.double() for tensor in inputs))
    assert_all_close(with_gradients(run, *inputs), expected, 1e-5 if dtype == torch.float32 else 2e-2)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), CONTEXTS, st.booleans())
def test_reference_follows_the_formula(lengths, context, is_relative):
    qkv, *relative = (tensor.double() for tensor in inputs_for(lengths, 2, 4, is_relative))
    rows = []
    for clip in qkv.view(-1, 3, 2, 4).split(lengths):
        for i, q in enumerate(clip[:, 0]):
            start = i - i % context.chunk
            seen = [
                j
                for j in range(len(clip))
                if start - (context.left or 99) <= j < start + context.chunk + (context.right or 99)
            ]
            scores = (q * clip[seen, 1]).sum(2)
            if relative:
                positions = relative[0].view(-1, 2, 4)[[max(lengths) - 1 - (i - j) for j in seen]]
                scores = ((q + relative[1][0]) * clip[seen, 1] + (q + relative[1][1]) * positions).sum(2)
            rows.append(((scores / 2).softmax(0)[:, :, None] * clip[seen, 2]).sum(0).flatten())
    assert relative_error(attending(lengths, 2, context)(qkv, *relative), torch.stack(rows)) < 1e-12


@pytest.mark.parametrize("use_reference", [False, True])
def test_dropout_masks_the_weights_alike_in_both_passes(build, use_reference):
    run, inputs = attending([60, 60], 1, AttentionContext(), rate=0.25), inputs_for([60, 60], 1, 60, True)
    inputs[0][:, 120:] = torch.eye(60).repeat(2, 1)  # so the output is the weights
    with backend.forced(backend.REFERENCE if use_reference else build):
        actual = with_gradients(run, *inputs)
    kept = actual[0] != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)

    def with_that_mask(qkv, *relative):
        identity = torch.cat([qkv[:, :120], inputs[0][:, 120:]], dim=1)
        weights = attending([60, 60], 1, AttentionContext())(identity, *relative) * kept / 0.75
        return (weights.view(2, 60, 60) @ qkv[:, 120:].view(2, 60, 60)).flatten(0, 1)

    assert_all_close(actual, with_gradients(with_that_mask, *(tensor.double() for tensor in inputs)), 1e-5)


@pytest.mark.parametrize("is_relative", [False, True])
def test_scores_beyond_the_range_of_fp16_do_no_harm(is_relative):
    qkv, *relative = inputs_for([20, 9], 2, 16, is_relative)
    run, qkv = attending([20, 9], 2, AttentionContext()), (qkv * 300).half()
    assert (qkv[:, :16] @ qkv[:, 32:48].T).isinf().any()
    assert relative_error(run(qkv, *relative), run(qkv.float(), *relative)) < 1e-3


def test_nan_stays_in_its_own_utterance(build):
    lengths = [50, 9, 9, 9, 11, 9]
    qkv, *relative = inputs_for(lengths, 2, 5, True)
    qkv[:50] = torch.nan
    for result in with_gradients(attending(lengths, 2, AttentionContext()), qkv, *relative)[:2]:
        assert result[:50].isnan().all() and result[50:].isfinite().all()


def test_what_all_keys_share_does_not_swamp_the_gradient_of_a_query_in_bf16(build, terms):
    (qkv,), run = inputs_for([100], 1, 44, False), attending([100], 1, AttentionContext())
    qkv[:, 44:88] += 100 * torch.randn(44)
    actual, expected = (with_gradients(run, each)[1] for each in (qkv.bfloat16(), qkv.bfloat16().double()))
    assert relative_error(actual[:, :44], expected[:, :44]) < 1e-2
