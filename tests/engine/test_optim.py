import json

import pytest
import torch
from nemo_recordings import recorded_files

from halfstep.config.training import OptimizerConfig, ScheduleConfig
from halfstep.engine.optim import Schedule, build_optimizer


@pytest.mark.slow
@pytest.mark.parametrize("path", recorded_files("schedules.json"))
def test_schedules_equal_nemos(path, nemo_tree, load):
    for case in json.loads(path.read_text()):
        nemo_tree["model"]["optim"] |= {"lr": case["lr"], "sched": {"name": case["name"], **case["args"]}}
        ours = load(text=nemo_tree).config
        schedule = Schedule(ours.schedule, ours.optimizer.lr, case["max_steps"])
        assert [schedule(step) for step in range(len(case["values"]))] == pytest.approx(
            case["values"], rel=1e-9
        ), case


@pytest.mark.parametrize(
    "name", sorted(set(ScheduleConfig.model_fields["name"].annotation.__args__) - {"cyclic"})
)
@pytest.mark.parametrize("steps", [1, 5, 6, 50])
def test_every_schedule_rises_to_its_peak_and_never_again(name, steps):
    schedule = Schedule(
        ScheduleConfig(name=name, warmup_steps=5, model_width=4, min_lr=1e-4, gamma=0.5), 0.1, steps
    )
    rates = [schedule(step) for step in range(steps + 10)]
    assert rates[:6] == sorted(rates[:6]) and rates[5:] == sorted(rates[5:], reverse=True)
    assert max(rates) == schedule.peak and min(rates) > 0


CYCLE = {"base_lr": 0.001, "max_lr": 0.02, "step_size_up": 3, "cycle_momentum": False}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", {"step_size": 4}),
        ("StepLR", {"step_size": 5, "gamma": 0.7}),
        ("ExponentialLR", {"gamma": 0.9}),
        ("CyclicLR", CYCLE),
        ("CyclicLR", CYCLE | {"mode": "triangular2", "step_size_down": 8}),
        ("CyclicLR", CYCLE | {"mode": "exp_range", "gamma": 0.95}),
    ],
)
def test_pytorchs_schedules_advance_as_under_nemo(nemo_tree, load, name, arguments):
    """NeMo steps ExponentialLR after each epoch, and the others after each optimizer step."""
    nemo_tree["model"]["optim"] |= {"lr": 0.01, "sched": {"name": name, **arguments}}
    ours = load(text=nemo_tree).config
    schedule = Schedule(ours.schedule, ours.optimizer.lr, run_steps=35, epoch_steps=7)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    reference = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments)
    for step in range(35):
        assert schedule(step) == pytest.approx(reference.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        if name != "ExponentialLR" or step % 7 == 6:
            reference.step()


@pytest.mark.parametrize("path", recorded_files("novograd.json"))
def test_novograd_equals_nemos(path):
    recorded = json.loads(path.read_text())
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in recorded["initial"].items()}
    optimizer = build_optimizer(
        OptimizerConfig(name="novograd", **recorded["hyperparameters"]), weights.values()
    )
    for step in recorded["steps"]:
        for name, weight in weights.items():
            weight.grad = torch.tensor(step["gradients"][name])
        optimizer.step()
        for name, weight in weights.items():
            torch.testing.assert_close(
                weight.detach(), torch.tensor(step["parameters"][name]), rtol=0, atol=1e-6
            )


def test_novograd_with_averaging_and_amsgrad_follows_the_paper():
    config = OptimizerConfig(
        name="novograd", lr=0.1, betas=(0.5, 0.25), eps=0, weight_decay=0.2, amsgrad=True, grad_averaging=True
    )
    weight = torch.tensor([1.0], requires_grad=True)
    optimizer = build_optimizer(config, [weight])
    for grad in (4.0, 1.0):
        weight.grad = torch.tensor([grad])
        optimizer.step()
    first = 0.5 * (4 / 4 + 0.2 * 1)
    second = 0.5 * first + 0.5 * (1 / 4 + 0.2 * (1 - 0.1 * first))  # the second moment stays at its highest
    assert weight.item() == pytest.approx(1 - 0.1 * first - 0.1 * second)


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-3, "amsgrad": True}),
        ("adamw", torch.optim.AdamW, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_every_option_reaches_pytorchs_optimizers(name, reference, options):
    options = {"lr": 0.1, "weight_decay": 0.3, **options}
    ours, theirs = torch.ones(5, requires_grad=True), torch.ones(5, requires_grad=True)
    optimizers = (
        build_optimizer(OptimizerConfig(name=name, **options), [ours]),
        reference([theirs], **options),
    )
    for grad in torch.randn(4, 5):
        ours.grad, theirs.grad = grad.clone(), grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_muon_equals_pytorchs_on_the_layers_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    shapes = [(12, 20), (12, 20), (30, 8), (6, 4, 3), (6, 1, 5), (7,), (9, 12)]
    ours = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    theirs = [torch.zeros(shape).flatten(min(len(shape) - 1, 1)).requires_grad_() for shape in shapes]
    options = {"lr": 0.1, "weight_decay": 0.3}
    optimizers = [
        build_optimizer(OptimizerConfig(name="muon", **options), ours, in_layers=ours[:-1]),
        torch.optim.Muon(theirs[:4], **options, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[4:], **options),
    ]
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.view_as(other).clone()
        for optimizer in optimizers:
            optimizer.step()
    for own, other in zip(ours, theirs, strict=True):  # PyTorch's iterates in bf16
        assert (own.view_as(other) - other).norm() < 0.04 * other.norm()
