"""Training RNN-T, TDT and hybrid models, intermediate CTC and several attention contexts."""

import math

import pytest
import torch
from helpers import assert_all_close, metric_rows
from nemo_recordings import FIXTURES
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from halfstep.data.plan import BatchIndices
from halfstep.formats.configs import load_config
from halfstep.kernels import backend
from halfstep.kernels.layout import PackedLayout
from halfstep.nn.weights import initialize
from halfstep.observe.profile import Profiler
from halfstep.tasks.asr.data import open_corpus
from halfstep.tasks.asr.heads.config import TransducerConfig
from halfstep.tasks.asr.heads.transducer import TransducerHead
from halfstep.tasks.asr.task import BLANK_VALIDATIONS, AsrTask

RNNT = "model.transducer={predictor_width: 16, joint_width: 24, predictor_dropout: 0.1, joint_dropout: 0.1}"
TDT = [
    RNNT,
    "model.transducer.durations=[0,1,2,4]",
    "model.transducer.sigma=0.02",
    "model.transducer.omega=0.3",
]
HYBRID = [*TDT, "model.transducer.with_ctc=true"]
CONFORMER = ["~model.encoder", "model.encoder={kind: conformer, layers: 2, width: 16, kernel: 3}"]
MODELS = FIXTURES / "nemo/transducers"
NVIDIA_CONFIGS = [
    "conformer_tdt_bpe",
    "conformer_tdt_bpe_stateless",
    "conformer_transducer_bpe",
    "conformer_transducer_char",
    "fast-conformer_transducer_bpe",
    "fastconformer_ctc_bpe_streaming",
    "fastconformer_hybrid_tdt_ctc_bpe",
    "fastconformer_hybrid_transducer_ctc_bpe",
    "fastconformer_transducer_bpe_streaming",
]


@pytest.fixture
def task_of(tones):
    def build(*overrides):
        data = [f"data.{split}.manifests=[{tones / split}.json]" for split in ("train", "val")]
        config = load_config(tones / "tiny.yaml", [*data, *overrides]).config
        task = AsrTask(config, *open_corpus(config))
        initialize(task.model, 0)
        return task, task.val.load(task.val.plan.step(0)[0])

    return build


@pytest.mark.parametrize(
    "settings",
    [
        {"predictor_layers": 2},
        {"cell_width": 12},
        {"predictor": "stateless", "context": 3, "predictor_norm": True},
    ],
)
def test_the_training_pass_scores_what_decoding_scores(settings):
    config = TransducerConfig(predictor_width=8, joint_width=9, durations=(0, 1, 2), **settings)
    initialize(head := TransducerHead(config, 6, 5), 0)
    layout, transcripts = PackedLayout([7, 3, 9]), [[1, 2], [], [4, 4, 0, 3, 1]]
    encoded = torch.randn(layout.frames, 6)
    losses = head.losses(encoded, layout, transcripts)
    with torch.no_grad():
        expected = [
            -head.log_likelihood(*each) for each in zip(layout.split(head(encoded)), transcripts, strict=True)
        ]
    assert losses.tolist() == pytest.approx(expected, rel=1e-5)
    losses.sum().backward()
    for name, weight in head.named_parameters():
        assert weight.grad.any() and not ("embedding" in name and (weight[-1].any() or weight.grad[-1].any()))


@pytest.mark.slow
def test_a_hybrid_learns_the_tones_with_both_heads(train, tones, trained):
    head = (
        "{predictor: stateless, predictor_width: 16, joint_width: 64, durations: [1,2,4,8], with_ctc: true}"
    )
    settings = [f"model.transducer={head}", "~augment", "trainer.val_every_steps=150"]
    run = train(*settings, init=trained.model, max_steps=150, log_every=100)
    last = metric_rows(run.model.parent, "val_wer_ctc")[-1]
    model = halfstep.load(run.model)
    assert last["val_wer"] == model.evaluate(tones / "val.json")["wer"]
    assert last["val_wer_ctc"] == model.evaluate(tones / "val.json", head="ctc")["wer"]
    assert last["val_cer"] < 0.25
    text = model.transcribe(clip := tones / "val0.wav", head="transducer")[0].text
    for head in ("ctc", "transducer"):
        assert (
            0 > model.log_likelihood(clip, text, head=head) > model.log_likelihood(clip, "c" * 9, head=head)
        )
    assert model.log_likelihood(clip, "ab" * 200, head="ctc") == -math.inf


def test_bf16_follows_fp32(task_of):
    task, batch = task_of(*HYBRID)
    task.model.eval()
    full, half = (task.loss(batch, dtype).total for dtype in (torch.float32, torch.bfloat16))
    gradients = (torch.autograd.grad(each, list(task.model.transducer.parameters())) for each in (half, full))
    assert half.item() == pytest.approx(full.item(), rel=1e-2)
    assert_all_close(*gradients, 0.1)


def test_omega_is_a_probability_that_only_training_draws(task_of):
    task, _ = task_of(*TDT, "~augment")
    batches = [task.train.load(BatchIndices([0], seed)) for seed in range(100)]
    assert 20 < sum(batch.as_rnnt for batch in batches) < 40
    assert not any(task.val.load(BatchIndices([0], seed)).as_rnnt for seed in range(20))
    for as_rnnt in (True, False):
        task.model.zero_grad()
        task.loss(
            next(batch for batch in batches if batch.as_rnnt == as_rnnt), torch.float32
        ).total.backward()
        assert task.model.transducer.out.weight.grad[-4:].any() != as_rnnt


def test_the_terms_are_weighted_and_reduced_as_in_nemo(task_of):
    inner = "model.intermediate_ctc={layers: [0, 1], weights: [0.1, 0.2]}"
    reductions = ["model.loss_per=token", "model.transducer.ctc_loss_per=utterance"]
    task, batch = task_of(*HYBRID, *CONFORMER, inner, *reductions)
    model, outputs = task.model.eval(), []
    model.encoder.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    encoded, layout = model.encode(*model.features.packed(batch.waves), torch.float32)
    transducer = model.transducer.losses(encoded, layout, batch.tokens).sum() / sum(map(len, batch.tokens))
    first, last = (
        model.head.losses(model.head(x), layout, batch.tokens).mean() for x in (outputs[0], encoded)
    )
    expected = 0.7 * (0.7 * transducer + 0.3 * last) + 0.1 * first + 0.2 * last
    torch.testing.assert_close(task.loss(batch, torch.float32).total / batch.count, expected)


def test_flops_are_those_of_pytorchs_counter_less_the_recomputed_logits():
    config = TransducerConfig(
        predictor_width=8, predictor_layers=2, cell_width=12, joint_width=9, durations=(0, 1)
    )
    initialize(head := TransducerHead(config, 6, 5), 0)
    layout = PackedLayout([7, 3])
    with backend.forced(backend.REFERENCE), FlopCounterMode(display=False) as counter:
        head.losses(torch.randn(10, 6, requires_grad=True), layout, [[1, 2], [3]]).sum().backward()
    recomputed = head.out.flops(7 * 3 + 3 * 2)
    assert counter.get_total_flops() - recomputed == head.training_flops(layout, [2, 1], 0, for_input=True)


def test_the_profile_finds_the_flops_that_the_task_counts(task_of):
    task, batch = task_of(RNNT, "model.transducer.joint_width=512")
    task.model.transducer.out.weight.data *= 30  # so that most cells are unlikely
    with (profiler := Profiler(task.model, torch.device("cpu"))).recording():
        task.loss(batch, torch.float32).total.backward()
    profile, layer = profiler.result(1), task.model.transducer.out
    cells = sum(
        task.model.frames_for(len(wave)) * (len(tokens) + 1)
        for wave, tokens in zip(batch.waves, batch.tokens, strict=True)
    )
    assert 0 < batch.skipped.count < cells
    assert "transducer.joint_and_loss" in repr(profile.modules)
    assert profile.recomputed_flops == layer.flops(cells - batch.skipped.count)
    assert profile.flops - profile.recomputed_flops == pytest.approx(task.flops(batch), rel=0.02)


@pytest.mark.slow
def test_training_draws_among_the_contexts_and_evaluation_takes_the_first(task_of):
    still = [f"model.encoder.{name}=0" for name in ("dropout", "input_dropout")] + [
        "model.encoder.conv_norm=layer"
    ]
    first, second = "{left: 2, right: 0}", "{left: 4, right: 0, chunk: 4}"
    several = [f"model.encoder.other_contexts=[{second}]", "model.encoder.context_probabilities=[0.2,0.8]"]
    x, layout = torch.randn(60, 20), PackedLayout([60])

    def encoder_with(context, *others):
        return task_of(*CONFORMER, *still, f"model.encoder.context={context}", *others)[0].model.encoder

    expected = [encoder_with(each)(x, layout, x.dtype)[0] for each in (first, second)]
    encoder = encoder_with(first, *several)
    torch.manual_seed(0)
    outputs = [encoder(x, layout, x.dtype)[0] for _ in range(50)]
    counts = [sum(torch.equal(output, each) for output in outputs) for each in expected]
    assert sum(counts) == 50 and 3 < counts[0] < 18
    torch.testing.assert_close(encoder.eval()(x, layout, x.dtype)[0], expected[0])


def test_a_transducer_that_emits_nothing_is_diagnosed(task_of):
    task, batch = task_of(RNNT)
    task.model.eval().transducer.out.bias.data[-1] = 100
    with torch.no_grad():
        metrics = task.summarize(task.score(batch).sums)
    assert "A transducer starts out so" in task.review([metrics] * BLANK_VALIDATIONS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([RNNT, "model.transducer.durations=[0,2]"], "durations must include 1"),
        ([RNNT, "model.transducer.omega=0.1"], "apply to a TDT only"),
        (["model.intermediate_ctc={layers: [0], weights: [0.3]}"], "it needs a Conformer"),
        ([*CONFORMER, "model.intermediate_ctc={layers: [2], weights: [0.3]}"], "has the layers 0 to 1"),
        ([*CONFORMER, RNNT, "model.intermediate_ctc={layers: [0], weights: [0.3]}"], "needs a CTC head"),
        ([*CONFORMER, "model.intermediate_ctc.layers=[0]"], "one weight for each layer"),
        ([*CONFORMER, "model.encoder.context_probabilities=[0.5,0.5]"], "one probability for each"),
    ],
)
def test_settings_that_cannot_train_are_refused(tones, overrides, message):
    with pytest.raises(halfstep.UserError, match=message):
        load_config(tones / "tiny.yaml", overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "overrides", "heads"),
    [
        ("rnnt_projected", [], ["transducer"]),
        ("tdt_bpe", ["~model", "vocabulary.learn=true"], ["transducer"]),
        ("rnnt_projected", ["model.transducer=null"], ["ctc"]),
        ("rnnt_projected", ["model.transducer.with_ctc=true"], ["ctc", "transducer"]),
        ("hybrid", ["~model"], ["ctc", "transducer"]),
        ("hybrid", [], ["ctc"]),
    ],
)
def test_fine_tuning_keeps_the_models_heads_unless_the_config_asks(train, source, overrides, heads):
    source = MODELS / source / "model.nemo"
    tuned = halfstep.load(train(*overrides, "optimizer.lr=1e-9", init=source, max_steps=1).model).network
    assert sorted(tuned.heads) == heads
    after = dict(tuned.named_parameters())
    for name, before in halfstep.load(source).network.named_parameters():
        if name in after:  # with a new vocabulary, the last row is still that of blank or of a duration
            rows = slice(None) if before.shape == after[name].shape else -1
            torch.testing.assert_close(after[name][rows], before[rows])


@pytest.mark.slow
def test_a_transducer_can_start_from_a_ctc_model(train, trained):
    tuned = halfstep.load(train(*HYBRID, "optimizer.lr=1e-9", init=trained.model, max_steps=1).model).network
    assert list(tuned.heads) == ["transducer", "ctc"]
    torch.testing.assert_close(tuned.head.weight, halfstep.load(trained.model).network.head.weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", NVIDIA_CONFIGS)
def test_nvidias_configs_train(shared, tones, tmp_path, said, name):
    sizes = [
        "model.encoder.n_layers=1",
        "model.encoder.d_model=16",
        "model.encoder.subsampling_conv_channels=4",
    ]
    if "_ctc_bpe_streaming" not in name:
        sizes += ["model.model_defaults.pred_hidden=8", "model.model_defaults.joint_hidden=8"]
    data = {"train": tones / "train.json", "val": tones / "val.json", "out": tmp_path}
    halfstep.train(shared / f"nemo/configs/nvidia/{name}.yaml", sizes, **data, max_steps=1, device="cpu")
    assert metric_rows(tmp_path)[0]["loss"] > 0 and "not a known setting" not in said.text


@pytest.mark.slow
def test_nemos_settings_of_the_loss_are_read(shared):
    overrides = [
        "model.loss.tdt_kwargs.fastemit_lambda=0.01",
        "model.loss.tdt_kwargs.clamp=2",
        "+model.rnnt_reduction=mean_volume",
        "model.interctc={loss_weights: [0.3], apply_at_layers: [8]}",
        "model.encoder.att_context_size=[[70,13],[70,1]]",
        "model.encoder.att_context_style=chunked_limited",
        "+model.encoder.att_context_probs=[0.75,0.25]",
    ]
    path = shared / "nemo/configs/nvidia/fastconformer_hybrid_tdt_ctc_bpe.yaml"
    model = load_config(path, overrides).config.model
    expected = {"sigma": 0.02, "omega": 0.1, "fastemit": 0.01, "clamp": 2, "ctc_weight": 0.3}
    assert expected.items() <= model.transducer.model_dump().items()
    assert (model.loss_per, model.transducer.ctc_loss_per) == ("token", "utterance")
    assert (model.intermediate_ctc.layers, model.intermediate_ctc.weights) == ((8,), (0.3,))
    contexts = [(each.left, each.chunk, chance) for each, chance in model.encoder.contexts]
    assert contexts == [(70, 14, 0.75), (70, 2, 0.25)]
    for override, message in {
        "model.loss.loss_name=multiblank_rnnt": "is not supported",
        "model.loss.loss_name=default": "go together",
        "model.decoder.random_state_sampling=true": "a random initial state",
        "+model.loss.tdt_kwargs.sigmas=1": "sigmas",
    }.items():
        with pytest.raises(halfstep.UserError, match=message):
            load_config(path, [override])
