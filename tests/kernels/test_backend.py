"""The choice of back end, and the registration of every operator."""

import importlib.util
import inspect
import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_all_close, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from halfstep import kernels
from halfstep.config.layers import AttentionContext
from halfstep.kernels import backend, norm
from halfstep.kernels.attention import RelativePositions, attention
from halfstep.kernels.convolution import convolve
from halfstep.kernels.cpu import machine
from halfstep.kernels.cross_entropy import linear_cross_entropy
from halfstep.kernels.ctc import ctc_losses
from halfstep.kernels.gating import gated, glu
from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.linear import batched_matmul
from halfstep.kernels.momentum import norms_of, scaled_momentum_step
from halfstep.kernels.prepacked import Bf16, Int8, prepack
from halfstep.kernels.rope import grouped_to_qkv
from halfstep.kernels.spectrum import filtered_spectrum
from halfstep.kernels.subsampling import depthwise_stage, subsample
from halfstep.kernels.transducer import TransducerOptions, transducer_losses
from halfstep.models.conformer.subsampling import StridedConv
from halfstep.nn.weights import initialize

HAS_TRITON = importlib.util.find_spec("triton") is not None
# A library's own name, such as `_avx2`, is no Python module.
MODULES = [
    importlib.import_module(each.name)
    for each in pkgutil.walk_packages(kernels.__path__, "halfstep.kernels.")
    if "._" not in each.name and (HAS_TRITON or ".triton" not in each.name)
]
OPERATORS = sorted(name for name in torch.ops.halfstep if not name.startswith("triton"))
needs_kernels = pytest.mark.skipif(not machine.instruction_sets(), reason="needs the compiled kernels")


@pytest.mark.parametrize(
    ("built", "used"),
    [({"avx2", "portable"}, "avx2"), ({"portable"}, "portable"), (set(), backend.REFERENCE)],
)
def test_a_missing_build_is_noted(monkeypatch, said, built, used):
    monkeypatch.delenv("HALFSTEP_KERNELS", raising=False)
    monkeypatch.setattr(machine, "supported_instruction_sets", lambda: ["avx2", "portable"])
    monkeypatch.setattr(machine, "library_path", lambda name: name in built)
    assert backend._default.__wrapped__() == used
    assert ("avx2 kernels were not built" in said.text) == (used != "avx2")


@pytest.mark.parametrize("value", ["reference", "plain"])
def test_both_names_select_the_reference(monkeypatch, value):
    monkeypatch.setenv("HALFSTEP_KERNELS", value)
    assert backend._default.__wrapped__() == backend.REFERENCE


def test_a_new_back_end_runs_only_what_it_accepts_and_supports(monkeypatch):
    def double(x, exact=False):
        return "reference"

    double.__module__ = "halfstep.kernels.double"
    module = SimpleNamespace(double=lambda x, exact=False: None if exact else "new")
    monkeypatch.setitem(sys.modules, "halfstep.kernels.new.double", module)
    monkeypatch.setitem(backend.BACKENDS, "new", lambda x, module: x.is_meta)
    run, meta = backend.operation("new")(double), torch.empty(1, device="meta")
    assert [run(meta), run(meta, exact=True), run(torch.empty(1))] == ["new", "reference", "reference"]


def test_every_implementation_has_the_parameters_of_its_reference():
    functions = {each for module in MODULES for each in vars(module).values() if inspect.isfunction(each)}
    operations = [each for each in functions if each.__code__ is gated.__code__]
    assert attention in operations
    for operation in operations:
        for name in inspect.getclosurevars(operation).nonlocals["backends"]:
            if name == "triton" and not HAS_TRITON:
                continue
            implementation = backend.implementation(name, operation.__wrapped__)
            assert implementation is not operation
            assert inspect.signature(implementation).parameters == inspect.signature(operation).parameters


@pytest.mark.parametrize("activation", ["silu", "selu"])
def test_the_fused_activation_equals_its_reference(build, activation):
    torch.manual_seed(0)
    layout = PackedLayout([5, 9])

    def run(x, y, scale, shift):
        branches = [norm.Affine(x, scale, shift), norm.Affine(y, shift, scale)]
        return norm.activate(branches, layout, activation)

    inputs = [torch.randn(shape) for shape in [(14, 6), (14, 6), (2, 6), (6,)]]
    assert_all_close(with_gradients(run, *inputs), with_gradients(run, *(x.double() for x in inputs)), 1e-5)


def run_every_operator():
    def parameter(*shape):
        return torch.randn(shape, requires_grad=True)

    layout, x, vector = PackedLayout([40, 30]), parameter(70, 8), parameter(8)
    stages = torch.nn.ModuleList(StridedConv(inputs, 4, False, False) for inputs in (1, 4))
    initialize(stages, 0)
    relative = RelativePositions(parameter(79, 8), parameter(2, 2, 4))
    outputs = [
        attention(parameter(70, 24), layout, 2, AttentionContext(), relative, 0.1),
        convolve(x, parameter(8, 1, 3), layout),
        convolve(x, parameter(6, 8, 3), layout),
        linear_cross_entropy(x, parameter(5, 8), torch.arange(70) % 5, range(5)),
        ctc_losses(x.log_softmax(1), layout, [[1, 2], [3]]),
        gated(x, "silu", parameter(70, 8)),
        glu(x),
        Branch(parameter(70, 8), vector, 0.5, 0.1).added_to(x),
        add_and_norm(x, Branch(parameter(70, 8), vector), vector, vector, 1e-5, torch.bfloat16)[1],
        norm.activate([norm.batch_norm(x, layout, vector, vector, 1e-5)[0]], layout, "relu"),
        norm.activate([norm.group_norm(x, layout, 2, vector, vector, 1e-5)], layout, "silu", 0.1),
        grouped_to_qkv(parameter(70, 2, 4, 8), torch.randn(2, 70, 4)),
        subsample(x.detach(), layout, stages, torch.float32)[0],
        transducer_losses(
            x, parameter(5, 8), parameter(6, 8), parameter(6), layout, [[1, 2], [3]], TransducerOptions()
        ),
    ]
    sum(output.sum() for output in outputs).backward()
    scaled_momentum_step(norms_of(x.detach()), *([torch.randn(5)] for _ in range(3)), 0.9, 0.1, 0.1)
    batched_matmul(torch.randn(2, 64, 5), torch.randn(2, 5, 3))
    filtered_spectrum(torch.randn(99), torch.tensor([0, 9]), torch.ones(12), 16, 2, torch.rand(3, 9))
    separable = StridedConv(4, 4, True, False)
    initialize(separable, 0)
    depthwise_stage(x.detach(), layout, stages[0], separable)[0].sum().backward()
    for form in (torch.float32, Bf16(), Int8()):
        prepack(torch.randn(64, 64, 3), None, form, 2)(torch.randn(21, 64))


@pytest.fixture(scope="module")
def sample_arguments():
    """Returns the arguments of one real call of each operator."""
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "halfstep":
                calls[operator.name()] = arguments
            return operator(*arguments, **options or {})

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, backend.forced(machine.instruction_sets()[0]), Recorder():
        patch.setattr(machine, "has_slow_blas", lambda: True)
        run_every_operator()
    return tree_map_only(torch.Tensor, lambda x: x.detach().nan_to_num(), calls)


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_has_a_true_schema_and_a_fake_implementation(sample_arguments, name):
    assert f"halfstep::{name}" in sample_arguments, "call the new operator in `run_every_operator`"
    with backend.forced(machine.instruction_sets()[0]):
        torch.library.opcheck(
            getattr(torch.ops.halfstep, name).default, sample_arguments[f"halfstep::{name}"]
        )


@needs_kernels
def test_kernels_run_with_a_note_if_pytorch_drops_a_private_function(monkeypatch, said):
    x = torch.linspace(-3, 3, 8).view(2, 4)
    with backend.forced(machine.instruction_sets()[0]):
        expected = gated(x, "silu")
        monkeypatch.delattr(torch._C._autograd, "_profiler_enabled")
        assert torch.equal(gated(x, "silu"), expected) and torch.equal(gated(x, "silu"), expected)
    assert said.text.count("goes through the dispatcher") == 1
