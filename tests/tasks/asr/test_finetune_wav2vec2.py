from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import assert_same_weights, metric_rows, weights_of
from wav2vec2_oracle import save_tiny

import halfstep
from halfstep.models.wav2vec2.hf import own_name

STILL = "optimizer.lr=0"
PLAIN_CONFIG = """
task: ctc
data: {train: {batch_size: 4}}
optimizer: {name: adamw, lr: 0.003}
trainer: {max_steps: 2, log_every: 1, precision: fp32, device: cpu}
"""


@pytest.fixture
def start(tmp_path):
    save_tiny(tmp_path / "start", layerdrop=0.0)
    return tmp_path / "start"


@pytest.fixture
def tune(tones, tmp_path):
    (tmp_path / "plain.yaml").write_text(PLAIN_CONFIG)

    def run(*overrides, out="run", **flags):
        data = {"train": tones / "train.json", "val": tones / "val.json"}
        return halfstep.train(tmp_path / "plain.yaml", overrides, **data, out=tmp_path / out, **flags)

    return run


def changed(start, run):
    before, after = safetensors.torch.load_file(start / "model.safetensors"), weights_of(run.model)
    names = {own_name(name): weight for name, weight in before.items() if "wav2vec2." in name}
    return {name for name, weight in names.items() if not torch.equal(weight, after[name])}


@pytest.mark.slow
def test_it_learns_with_a_frozen_extractor_in_the_labels_case(tune, start, said):
    run = tune("+augment.masks.time_masks=1", init=start, max_steps=20)
    losses, learned = [row["loss"] for row in metric_rows(run.folder)], changed(start, run)
    assert max(losses[-5:]) < losses[0] / 2 and "frozen: the extractor" in said.text
    assert {"encoder.mask_vector.weight", "encoder.positions.gain", "encoder.projection.weight"} <= learned
    assert not any("extractor" in name for name in learned)
    vocabulary = halfstep.load(run.folder).vocabulary
    assert vocabulary.decode(vocabulary.encode("ab c")) == "AB C" and vocabulary.blank == 2


@pytest.mark.slow
def test_the_extractor_can_learn_too(tune, start):
    assert "encoder.extractor.layers.0.conv.weight" in changed(
        start, tune("+freeze.extractor=false", init=start)
    )


@pytest.mark.slow
def test_a_config_for_mel_features_gives_way(train, tune, start, tones, said):
    run = train(STILL, init=start, max_steps=1)
    assert "model.features: the waveform, not mel features" in said.text
    clip = tones / "val0.wav"
    assert torch.equal(halfstep.load(run.folder).log_probs(clip), halfstep.load(start).log_probs(clip))
    tune("+model.features.mels=20", "+model.encoder.output_dropout=0.3", init=start, out="other")
    assert "settings of mel features have no effect" in said.text
    assert halfstep.load(run.folder.with_name("other")).network.config.encoder.output_dropout == 0.3


@pytest.mark.slow
def test_lower_case_symbols_keep_the_weights_of_upper_case_ones(tune, start):
    old, new = halfstep.load(start), halfstep.load(tune(STILL, "+vocabulary.learn=true", init=start).folder)
    assert new.vocabulary.symbols == [" ", "a", "b", "c"]
    rows = [*(old.vocabulary.symbols.index(symbol) for symbol in " ABC"), -1]
    assert torch.equal(new.network.head.weight, old.network.head.weight[rows])


@pytest.mark.slow
def test_a_pretrained_model_gets_a_vocabulary_and_resumes_exactly(tune, tmp_path, said):
    save_tiny(tmp_path / "start", "Wav2Vec2ForPreTraining")
    whole = tune(init=tmp_path / "start", max_steps=4, out="whole")
    assert "4 symbols, with a new output layer" in said.text
    tune(init=tmp_path / "start")
    assert_same_weights(tune(max_steps=4).model, whole.model)


def test_from_scratch_nothing_is_frozen(tune, said):
    sizes = "layers: 1, width: 16, heads: 2, feed_forward: 16, position_kernel: 4, position_groups: 2"
    layers = "[{channels: 8, kernel: 10, stride: 5}, {channels: 8, kernel: 32, stride: 32}]"
    run = tune(f"+model.encoder={{kind: wav2vec2, {sizes}, extractor: {{layers: {layers}}}}}")
    assert "frozen" not in said.text and halfstep.load(run.folder).network.seconds_per_frame == 0.01


@pytest.mark.parametrize(("has_norms", "size"), [(False, 4), (True, 4), (True, 8)])
def test_only_small_batches_through_a_batch_norm_draw_a_warning(start, tones, said, has_norms, size):
    tests = Path(__file__).parents[2]
    halfstep.check(
        tests / "docs/configs/speech_to_text_finetune.yaml",
        ["+trainer.sync_batchnorm=true", f"model.train_ds.batch_size={size}"],
        init=tests / "fixtures/nemo/models/quartznet/model.nemo" if has_norms else start,
        train=tones / "train.json",
        val=tones / "val.json",
    )
    assert ("are noisy" in said.text) == (has_norms and size < 8)
