"""Fine-tuning with another vocabulary, from parts of models, and on text in another style."""

import json

import pytest
import torch
from helpers import assert_same_weights, weights_of
from nemo_recordings import FIXTURES
from random_recognizers import save_random

import halfstep
from halfstep.data.text.vocabulary import Vocabulary
from halfstep.tasks.asr.folder import save_recognizer
from halfstep.tasks.asr.loading import read_model, read_network
from halfstep.tasks.asr.text_checks import check_style

STILL = ["~model", "optimizer.lr=0", "freeze.batch_norm=true"]
TDT, HYBRID, RNNT = (
    FIXTURES / f"nemo/transducers/{name}/model.nemo" for name in ("tdt_bpe", "hybrid", "rnnt_projected")
)
PROJECTIONS = ["transducer.encoder_projection", "transducer.predictor_projection"]
FINE_TUNING_YAML = """\
init_from_nemo_model: null
model: {train_ds: {batch_size: 2}, optim: {name: adamw, lr: 0}}
trainer: {max_steps: 1, accelerator: cpu}
freeze: {batch_norm: true}
"""


@pytest.fixture(scope="module")
def tdt(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("tdt") / "model", "tdt")


@pytest.fixture
def persian(tones, tmp_path):
    """The tones, with two of their three letters in another script."""
    rows = [json.loads(line) for line in (tones / "train.json").read_text().splitlines()]
    for row in rows:
        row["text"] = row["text"].translate(str.maketrans("bc", "بپ"))
        row["audio_filepath"] = str(tones / row["audio_filepath"])
    (tmp_path / "persian.json").write_text("\n".join(map(json.dumps, rows)))
    return {"train": tmp_path / "persian.json", "val": tmp_path / "persian.json"}


@pytest.fixture
def from_parts(tones, tmp_path):
    (config := tmp_path / "finetune.yaml").write_text(FINE_TUNING_YAML)

    def run(parts, *overrides, config=config, **flags):
        overrides = [f"++init_from_nemo_model={parts}", *overrides]
        flags = {"train": tones / "train.json", "out": tmp_path / "run", "profile_step": 0, **flags}
        return read_network(halfstep.train(config, overrides, **flags).model)

    return run


def kept(network, source):
    """Returns the names of the matrices that the network shares with a trained model."""
    before = read_network(source).state_dict()
    matrices = ((name, weight) for name, weight in network.named_parameters() if weight.ndim > 1)
    return {name for name, weight in matrices if name in before and torch.equal(weight, before[name])}


def matrices(network, *prefixes):
    return {
        name for name, weight in network.named_parameters() if weight.ndim > 1 and name.startswith(prefixes)
    }


@pytest.mark.parametrize("head", ["tdt", "stateless"])
@pytest.mark.parametrize("flag", ["extend_vocabulary", "new_vocabulary"])
def test_shared_symbols_blank_and_durations_keep_their_rows(train, persian, tmp_path, head, flag):
    source = save_random(tmp_path / "source", head)
    run = train(*STILL, init=source, max_steps=1, **persian, **{flag: True})
    old, new = (halfstep.load(each).vocabulary.symbols for each in (source, run.model))
    assert {"a", "ب", "پ"} <= set(new) and (new[: len(old)] == old) == (flag == "extend_vocabulary")
    before, after = weights_of(source), weights_of(run.model)
    for name, weight in before.items():
        if "embedding" in name or name.startswith("transducer.out"):
            assert torch.equal(after[name][len(new) :], weight[len(old) :])
            assert all(torch.equal(after[name][new.index(s)], weight[old.index(s)]) for s in {*old} & {*new})
        else:
            assert torch.equal(after[name], weight)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["tdt", "ctc"])
def test_what_the_logits_have_in_common_does_not_affect_new_symbols(train, persian, tmp_path, head):
    """Parakeet's logits are all far below zero."""
    source, scores = save_random(tmp_path / "source", head), []
    for shift in (0, -1):
        network, vocabulary = read_model(source, None, None)
        layer = network.head if head == "ctc" else network.transducer.out
        for weight in (layer.weight, layer.bias):
            weight.data = weight.data + shift
        (folder := tmp_path / f"shifted{shift}").mkdir()
        save_recognizer(folder, network, vocabulary)
        run = train(*STILL, init=folder, max_steps=1, extend_vocabulary=True, out=f"run{shift}", **persian)
        scores.append(run.metrics["val_loss"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.slow
def test_an_extended_run_resumes_exports_and_takes_lora(train, persian, tmp_path):
    flags = {"init": TDT, "extend_vocabulary": True, "lora": 2, **persian}
    whole = train("~model", "schedule.total_steps=3", max_steps=3, out="whole", **flags)
    train("~model", "schedule.total_steps=3", max_steps=1, **flags)
    assert_same_weights(train("~model", "schedule.total_steps=3", max_steps=3, **flags).model, whole.model)
    vocabulary = halfstep.load(halfstep.export(whole.model, tmp_path / "tuned.nemo")).vocabulary
    assert vocabulary.decode(vocabulary.encode("aب پ")) == "aب پ"


@pytest.mark.parametrize(
    ("flags", "message"),
    [({}, "give --init MODEL"), ({"init": TDT, "new_vocabulary": True}, "choose one")],
)
def test_only_a_trained_models_vocabulary_can_be_extended(train, flags, message):
    with pytest.raises(halfstep.UserError, match=message):
        train(extend_vocabulary=True, **flags)


@pytest.mark.parametrize(
    ("texts", "lacking"),
    [
        (["ab ba", "b <UNK>", "", "ba", "a", "Ab."], "casing and punctuation, but"),
        (["AB BA."], "casing, but"),
        (["Ab b'a"], "writes punctuation, but"),
        (["Ab, ba", "ab?"], None),
        (["سلام؟"], None),
    ],
)
def test_text_without_the_models_casing_or_punctuation_draws_a_warning(said, texts, lacking):
    check_style(texts, Vocabulary.from_labels([*" ab'", "<Pad.>"]))
    assert not said.text
    check_style(texts, Vocabulary.from_labels(list(" abAB.,?")))
    assert lacking in said.text and "halfstep punctuate" in said.text if lacking else not said.text


def test_check_compares_the_text_with_the_trained_model(tones, tmp_path, said):
    cased = save_random(tmp_path / "cased", "tdt", labels=Vocabulary.from_labels(list(" abcABC.")))
    assert not halfstep.check(
        tones / "tiny.yaml", ["~model"], init=cased, train=tones / "train.json"
    ).problems
    assert "the model writes casing and punctuation" in said.text


@pytest.mark.parametrize(
    ("parts", "prefixes"),
    [
        ("{first: {path: %s, include: [encoder]}}", ["encoder."]),
        ("{first: {name: %s, exclude: [decoder, joint_net]}}", ["encoder.", *PROJECTIONS]),
        ("{path: %s, include: [joint, embed], exclude: [net]}", [*PROJECTIONS, "transducer.predictor.emb"]),
    ],
)
def test_include_and_exclude_select_by_nemos_names(from_parts, tdt, said, parts, prefixes):
    network = from_parts(parts % tdt)
    assert kept(network, tdt) == matrices(network, *prefixes) and "initialized at random" in said.text


def test_the_parts_of_several_models_bring_their_architectures(from_parts, tdt, tmp_path):
    encoder = save_random(tmp_path / "encoder", "ctc", encoder={"layers": 2, "kernel": 3})
    parts = f"{{a: {{path: gone.nemo, include: [encoder]}}, b: {{path: {tdt}, exclude: [encoder]}}}}"
    network = from_parts(parts, init=encoder)
    assert kept(network, encoder) == matrices(network, "encoder.") and len(network.encoder.layers) == 2
    assert kept(network, tdt) >= matrices(network, "transducer.") != set()


@pytest.mark.parametrize(
    ("parts", "flags", "message"),
    [
        ("{a: {include: [encodr]}}", {}, "leave none of the weights.*encoder.layers"),
        ("{a: {exclude: [linear_q]}}", {"lora": 2}, "Include the whole encoder"),
        (
            f"{{a: {{}}, b: {{path: {RNNT}, include: [encoder.layers]}}, c: {{path: {TDT}}}}}",
            {},
            "do not fit",
        ),
    ],
)
def test_parts_that_cannot_work_are_refused(from_parts, tdt, parts, flags, message):
    with pytest.raises(halfstep.UserError, match=message):
        from_parts(parts, init=tdt, extend_vocabulary=True, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parts", "durations"),
    [
        ("speech_to_text_finetune", HYBRID, ()),
        ("speech_to_text_finetune", f"{{model0: {{path: {RNNT}, include: [encoder]}}}}", ()),
        ("conformer_tdt_bpe_stateless", f"{{model0: {{path: {RNNT}, include: [encoder]}}}}", (0, 1, 2, 3, 4)),
        ("conformer_ctc_bpe", RNNT, None),
    ],
)
def test_nvidias_configs_start_from_a_transducer(shared, from_parts, name, parts, durations):
    overrides = ["model.optim.lr=1e-30", "model.optim.sched.min_lr=0", "model.train_ds.batch_size=2"]
    network = from_parts(parts, *overrides, config=shared / f"nemo/configs/nvidia/{name}.yaml", max_steps=1)
    assert (network.config.transducer and network.config.transducer.durations) == durations
    prefixes = [""] if parts == HYBRID else ["encoder."]
    assert kept(network, HYBRID if parts == HYBRID else RNNT) == matrices(network, *prefixes)
