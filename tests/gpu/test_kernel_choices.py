"""The checks that precede a kernel's first use."""

import json
import shutil

import pytest
import torch
from helpers import assert_all_close, with_gradients
from torch.nn.functional import scaled_dot_product_attention

import halfstep
from halfstep.config.layers import AttentionContext
from halfstep.engine.setup import run as setup
from halfstep.errors import UserError
from halfstep.kernels import backend, choices, trials
from halfstep.kernels.attention import attention
from halfstep.kernels.flash import attention as flash
from halfstep.kernels.layout import PackedLayout

gating = pytest.importorskip("halfstep.kernels.triton.gating")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
KEY, CPU = "triton/gating float32", torch.device("cpu")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(trials, "LENGTHS", (13, 1, 24))
    monkeypatch.setattr(trials, "WIDTH", 16)


@pytest.fixture
def times(device, small, monkeypatch, tmp_path):
    """Sets up a choice about one kernel, with these seconds for it and for its reference."""
    times = {"triton/gating": 1, "": 2}
    monkeypatch.setattr(trials, "TRIALS", {"triton/gating": trials.TRIALS["triton/gating"]})
    monkeypatch.setattr(trials, "seconds", lambda kernel, used, *_: times[used])
    monkeypatch.setattr(choices, "has_triton", lambda device: True)
    monkeypatch.setattr(choices, "_folder", lambda device: tmp_path / "kernels")
    with backend.forced(backend.TRITON):
        yield times


def choose(device, earlier=None):
    return choices.choose_all(device, [torch.float32], {} if earlier is None else {KEY: earlier})[KEY]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [name for name in trials.TRIALS if name.startswith("triton")])
def test_each_trial_runs_its_kernel_and_passes(device, small, kernel, monkeypatch):
    launch, modules = gating.Kernel.__call__, set()
    monkeypatch.setattr(
        gating.Kernel, "__call__", lambda *a, **k: modules.add(a[0].jit.fn.__module__) or launch(*a, **k)
    )
    dtype = trials.TRIALS[kernel].dtypes[-1]
    with backend.forced(backend.TRITON):
        assert trials.largest_error(kernel, device, dtype) < trials.TOLERANCES[dtype] / 2
    assert f"halfstep.kernels.{kernel.replace('/', '.').replace('dropout', 'norm')}" in modules


@pytest.mark.slow
def test_a_trial_is_timed(device, small):
    with backend.forced(backend.TRITON):
        assert trials.fault_of("triton/gating", device, torch.float32) in ("", choices.SLOWER)


def test_an_error_is_not_remembered_unless_it_crashed_the_device(device, times, monkeypatch, said):
    with monkeypatch.context() as broken:
        broken.setattr(trials, "fault_of", None)
        assert not choose(device)
    assert choose(device)
    shutil.rmtree(choices._folder(device))
    with monkeypatch.context() as broken, pytest.raises(UserError, match="Start again"):
        broken.setattr(trials, "fault_of", None)
        broken.setattr(trials, "has_crashed", lambda device: True)
        choose(device)
    assert not choose(device)


def test_a_memory_estimate_launches_no_kernel(tiny):
    config, overrides, flags = tiny("conformer")
    with backend.forced(backend.TRITON):
        assert halfstep.check(config, overrides, **flags, device="cpu").memory["activations"]


def test_a_good_kernel_is_chosen_and_not_tried_again(device, times, monkeypatch, said):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert choose(device)
    monkeypatch.setattr(trials, "fault_of", None)
    assert choose(device) and "replaced" not in said.text and torch.equal(torch.get_rng_state(), state)


def test_a_slower_kernel_is_replaced_unless_the_run_has_used_it(device, times, said):
    times[""] = 0.5
    assert [choose(device), choose(device, earlier=True)] == [False, True]
    assert said.text.count(f"{KEY} is replaced by PyTorch's operations, as it is slower") == 1


def test_a_run_that_did_without_a_kernel_goes_on_without_it(device, times):
    assert not choose(device, earlier=False)


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (lambda ctx, grad: (grad, grad, None), "its results differ by"),
        (lambda ctx, grad: (grad * torch.nan, grad, None), "its results differ by nan"),
        (lambda ctx, grad: 1 / 0, "it fails with ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_is_replaced_even_in_a_resumed_run(
    device, times, monkeypatch, said, backward, reason
):
    monkeypatch.setattr(gating._Gated, "backward", staticmethod(backward))
    assert not choose(device, earlier=True) and reason in said.text


def test_the_choice_is_saved_with_the_run(tiny, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(choices, "chosen", {})
    monkeypatch.setattr(
        setup, "choose_kernels", lambda device, dtype, earlier: given.append({**earlier}) or {KEY: False}
    )
    config, overrides, flags = tiny("gpt")
    for steps in (1, 2):
        halfstep.train(config, overrides, **flags | {"max_steps": steps}, device="cpu", out=tmp_path)
    saved = json.loads(max(tmp_path.glob("checkpoints/*/progress.json")).read_text())["progress"]["kernels"]
    assert given == [{}, {KEY: False}] and saved == choices.chosen == {KEY: False}


def test_forcing_the_kernels_without_a_gpu_or_the_interpreter_is_explained(monkeypatch):
    monkeypatch.setenv("HALFSTEP_KERNELS", "triton")
    monkeypatch.setattr(backend, "_is_interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        backend._default.__wrapped__()


@pytest.mark.parametrize("right", [None, 0])
def test_flash_attention_gets_the_utterances_offsets(right, monkeypatch):
    """The operator's own schema checks the arguments on the meta device, and a stand-in their meaning."""
    layout, context = PackedLayout([5, 1, 9]), AttentionContext(right=right)
    meta = torch.empty(15, 48, device="meta", dtype=torch.bfloat16, requires_grad=True)
    out = flash.attention(meta, PackedLayout(layout.lengths, "meta"), 2, context, None, 0.1)
    assert out.shape == (15, 16) and out.requires_grad

    def stand_in(q, k, v, offsets, key_offsets, longest, longest_keys, rate, is_causal, with_mask):
        assert (offsets.dtype, longest, longest_keys) == (torch.int32, 9, 9) and offsets is key_offsets
        clips = zip(
            *(each.transpose(0, 1).split(offsets.diff().tolist(), 1) for each in (q, k, v)), strict=True
        )
        return [
            torch.cat(
                [scaled_dot_product_attention(*each, is_causal=is_causal) for each in clips], 1
            ).transpose(0, 1)
        ]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", stand_in)
    qkv = torch.randn(15, 48, generator=torch.Generator().manual_seed(0))
    results = [
        with_gradients(lambda x, f=f: f(x, layout, 2, context, None, 0.0), qkv)
        for f in (flash.attention, attention)
    ]
    assert_all_close(*results, 1e-5)
    assert flash.attention(qkv, layout, 2, AttentionContext(left=3), None, 0.0) is None
