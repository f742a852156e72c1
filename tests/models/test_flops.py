"""A task's FLOPs against PyTorch's counter, and against the profiler's count of the operators that ran."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from halfstep.kernels import backend
from halfstep.kernels.cpu import machine
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.transducer import SkippedCells
from halfstep.nn.spec_augment import Masks
from halfstep.nn.weights import initialize
from halfstep.observe.profile import Profiler
from halfstep.phases import PhaseClock
from halfstep.tasks.asr.config import AsrConfig
from halfstep.tasks.asr.freezing import freeze
from halfstep.tasks.asr.model import AsrNetwork
from halfstep.tasks.asr.task import AsrTask


def jasper(*blocks):
    return {"blocks": [{"channels": 48, "kernel": 11, **block} for block in blocks]}


def conformer(**options):
    return {"kind": "conformer", "layers": 2, "width": 48, "heads": 2, "kernel": 9, **options}


SEPARABLE = {"separable": True, "repeat": 3, "residual": "input"}
ENCODERS = {
    "jasper": jasper(
        {"stride": 2}, *[{"residual": "dense", "repeat": 3}] * 3, {"dilation": 2}, {"kernel": 1}
    ),
    "quartznet": jasper({"stride": 2, "separable": True}, *[SEPARABLE] * 2, {"kernel": 1}),
    "citrinet": jasper(
        {"separable": True, "kernel": 5},
        *[{**SEPARABLE, "stride": stride, "stride_last": True, "squeeze_excite": 8} for stride in (2, 1, 2)],
    ),
    "conformer": conformer(),
    "fastconformer": conformer(subsampling={"factor": 8, "separable": True, "channels": 16}),
    "absolute": conformer(positions="absolute", output_width=20),
}
UNUSUAL = {
    "dense from the start": jasper(*[{"residual": "dense", "groups": 2}] * 2, {}, {"residual": "dense"}),
    "residual from the start": jasper({**SEPARABLE, "heads": 4, "stride": 2}, {"residual": "dense"}),
    "no subsampling": conformer(subsampling={"factor": 1}),
    "vgg": conformer(subsampling={"kind": "vgg", "channels": 4}),
    "conv1d": conformer(subsampling={"kind": "conv1d", "separable": True, "channels": 8}),
    "stacking": conformer(subsampling={"kind": "stacking", "factor": 3}),
    "stacking with a norm": conformer(subsampling={"kind": "stacking", "norm": True}),
    "striding reduction": conformer(
        positions="absolute", reduction={"kind": "striding", "after_layer": 0}, output_width=8
    ),
    "pooling reduction": conformer(positions="absolute", reduction={"kind": "pooling"}, output_width=8),
}
LENGTHS = (21000, 9000, 32001, 14200)


def task_and_batch(encoder, **settings):
    """Builds only as much of a task and a batch as the loss and the FLOPs need."""
    task = object.__new__(AsrTask)
    task.config = AsrConfig(model={"features": {"mels": 20}, "encoder": encoder}, **settings)
    task.model = AsrNetwork(task.config.model, 11)
    initialize(task.model, seed=0)
    freeze(task.model, task.config.freeze)
    task._shares, task.term_names = {"ctc_loss": 1.0}, ()
    torch.manual_seed(0)
    waves = [torch.randn(length) for length in LENGTHS]
    return task, SimpleNamespace(waves=waves, tokens=[[1, 2]] * 4, masks=Masks([]), skipped=SkippedCells())


def convolution_backward(grad, x, weight, *settings, out_shape):
    """PyTorch's own formula overlooks the groups."""
    return 2 * grad[0] * math.prod(grad[2:]) * math.prod(weight) * sum(settings[-1][:2])


@pytest.fixture
def counted(monkeypatch):
    """Counts the reference implementations' FLOPs in both passes, clip by clip to avoid padding."""

    def direct_convolve(x, weight, layout, *, stride, dilation, lookahead):
        out = torch.conv1d(
            x.T,
            weight,
            None,
            stride,
            dilation * (weight.shape[2] // 2),
            dilation,
            x.shape[1] // weight.shape[1],
        )
        return out.T

    def direct_gated(x, weight, bias, layout, axis):
        return direct_convolve(
            torch.nn.functional.glu(x), weight, layout, stride=1, dilation=1, lookahead=None
        )

    def count(forward, clips):
        counter = FlopCounterMode(
            display=False, custom_mapping={torch.ops.aten.convolution_backward: convolution_backward}
        )
        with (
            monkeypatch.context() as patch,
            backend.forced(backend.REFERENCE),
            sdpa_kernel(SDPBackend.MATH),
            counter,
        ):
            patch.setattr("halfstep.nn.weights.convolve", direct_convolve)
            patch.setattr("halfstep.nn.weights.gated_depthwise_convolution", direct_gated)
            for clip in clips:
                forward(clip, Layout(), torch.float32)[0].sum().backward()
        return counter.get_total_flops()

    return count


def clips_of(task, batch):
    features, layout = task.model.features.packed(batch.waves)
    return layout.split(features)


def needless(encoder, clips, backward=True):
    """Counts the reference's per-clip FLOPs for relative positions that a batch does not need.

    It scores twice as many distances as a query has keys, and projects the distances anew for each clip.
    """
    config = encoder.config
    if config.kind == "jasper" or config.positions == "absolute":
        return 0
    lengths = sorted(encoder.frames_for(len(clip)) for clip in clips)
    scores = sum(frames**2 for frames in lengths) * (3 if backward else 1)
    projections = sum(2 * frames - 1 for frames in lengths[:-1]) * config.width * (2 if backward else 1)
    return config.layers * 2 * config.width * (scores + projections)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_tasks_flops_agree_with_pytorchs_counter(name, frozen, counted):
    task, batch = task_and_batch(ENCODERS[name], freeze={"encoder": frozen}, init="a trained model")
    clips = clips_of(task, batch)
    expected = counted(task.model.log_probs, clips) - needless(task.model.encoder, clips, not frozen)
    assert task.flops(batch) == pytest.approx(expected, rel=0.02)


def encoder_flops(encoder, lengths):
    return encoder.flops(PackedLayout(lengths)) + encoder.backward_flops(PackedLayout(lengths))


@pytest.mark.parametrize("name", ENCODERS | UNUSUAL)
def test_an_encoders_two_passes_agree_with_pytorchs_counter(name, counted):
    encoder, clip = task_and_batch((ENCODERS | UNUSUAL)[name])[0].model.encoder, torch.randn(131, 20)
    assert encoder_flops(encoder, [131]) == counted(encoder, [clip]) - needless(encoder, [clip])


@pytest.mark.parametrize(
    "context", [{"left": 4}, {"left": 5, "right": 2}, {"left": 6, "right": 0, "chunk": 3}]
)
def test_limited_context_spares_the_pairs_that_are_not_seen(context):
    """Which keys a query sees is read from where the gradient of its output reaches."""
    lengths = [7, 19, 12]
    limited, whole = (
        task_and_batch(conformer(context=each))[0].model.encoder.layers[0].attention for each in (context, {})
    )
    layout = PackedLayout(lengths)
    reach = torch.autograd.functional.jacobian(lambda x: limited(x, layout, None).sum(1), torch.randn(38, 48))
    hidden = sum(length**2 for length in lengths) - int(reach.ne(0).any(2).sum())
    assert hidden > 0
    assert whole.flops(layout, True) - limited.flops(layout, True) == 3 * 2 * 48 * hidden


@pytest.mark.slow
def test_layer_drop_counts_what_runs_on_average(counted, monkeypatch):
    encoder = task_and_batch(conformer(layers=3, layer_drop=0.5, positions="absolute"))[0].model.encoder
    counts = []
    for draw in (0.125, 0.375, 0.625, 0.875):
        monkeypatch.setattr(torch, "rand", lambda *_, draw=draw, **__: torch.tensor(draw))
        counts.append(counted(encoder, [torch.randn(131, 20)]))
    assert counts[0] < counts[1] < counts[2]
    assert encoder_flops(encoder, [131]) == pytest.approx(sum(counts) / 4)


def profile_of(task, batch):
    profiler = Profiler(task.model, torch.device("cpu"))
    with PhaseClock(torch.device("cpu")).running(), profiler.recording():
        task.loss(batch, torch.float32).total.backward()
    return profiler.result(1)


@pytest.mark.slow
@pytest.mark.skipif(not machine.instruction_sets(), reason="needs the compiled kernels")
@pytest.mark.parametrize("context", [{}, {"left": 6, "right": 0, "chunk": 3}])
@pytest.mark.parametrize("ours", [False, True])
def test_a_profile_finds_the_same_flops_in_our_kernels_and_padding_in_the_references(
    context, ours, monkeypatch
):
    monkeypatch.setattr("halfstep.kernels.cpu.machine.has_slow_blas", lambda: ours)
    task, batch = task_and_batch(conformer(subsampling={"factor": 1}, context=context))
    lengths = [len(clip) for clip in clips_of(task, batch)]
    needed = encoder_flops(task.model.encoder, lengths) + 3 * task.model.head.flops(sum(lengths))
    with backend.forced(machine.instruction_sets()[0]):
        profile = profile_of(task, batch)
    assert profile.flops - profile.recomputed_flops == pytest.approx(needed, rel=0.001)
    assert profile.padding_share(needed) < 0.001
    if not context:  # the content and the position scores, in each of two layers
        assert profile.recomputed_flops == 2 * 2 * 2 * 48 * sum(length**2 for length in lengths)
    with backend.forced(backend.REFERENCE):
        assert profile_of(task, batch).padding_share(needed) > 0.05
