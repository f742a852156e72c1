"""`model.stream()`, against NeMo's recorded outputs and against offline transcription."""

from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo_recordings import SHARED, RecordedModel, needs_shared
from random_recognizers import CLIPS, save_random

import halfstep
from halfstep.data.audio.manifest import read_manifests
from halfstep.data.text.vocabulary import Vocabulary
from halfstep.errors import UserError
from halfstep.kernels.prepacked import has_fast_int8
from halfstep.tasks.asr.streaming.frames import CachedFrames
from halfstep.tasks.asr.timestamps import joined_words

RATE = 16000
SPEECH = np.concatenate([soundfile.read(clip, dtype="float32")[0] for clip in [*CLIPS, *CLIPS]])
CACHE_AWARE = {
    "layers": 2,
    "lookahead": 0,
    "conv_norm": "layer",
    "subsampling": {"factor": 8, "separable": True, "channels": 8, "causal": True},
    "context": {"left": 8, "right": 0, "chunk": 4},
    "other_contexts": [{"left": 5, "right": 0}],
}
VARIANTS = {
    "ctc": {},
    "rnnt": {"conv_norm": "batch", "subsampling": {"factor": 4, "channels": 8, "causal": True}},
    "tdt": {"positions": "absolute", "output_width": 16},
}


def streamed(model, wave, cuts=(), **options):
    stream = model.stream(**options)
    words = [word for piece in np.split(wave, sorted(cuts)) for word in stream.push(piece)]
    return words + stream.finish()


def every(step, wave):
    return range(step, len(wave), step)


@pytest.fixture(scope="module", params=VARIANTS)
def cache_aware(request, tmp_path_factory):
    labels = Vocabulary.from_labels(["a", " b", "c", " d", "e", " f", "g"])
    encoder, folder = CACHE_AWARE | VARIANTS[request.param], tmp_path_factory.mktemp("stream") / "model"
    save_random(folder, request.param, labels=labels, features={"normalize": "none"}, encoder=encoder)
    return halfstep.load(folder, precision="fp64", device="cpu")


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["streaming_ctc", "streaming_rnnt"])
def test_each_latency_gives_nemos_offline_frames_and_text(name):
    recorded = RecordedModel(SHARED, SHARED / "nemo/transducers" / name)
    model = halfstep.load(recorded.path, device="cpu")
    options = model._options()
    for stem, clip in recorded.clips.items():
        wave = soundfile.read(clip["audio"], dtype="float32")[0]
        for index, each in enumerate(clip["contexts"]):
            left, right = each["context"]
            words = streamed(model, wave, every(1234, wave), latency=0.08 * (right + 1))
            assert joined_words(words).split() == each["text"].split()
            with torch.no_grad():
                source = CachedFrames(model._pipeline, options, index)
                steps = [*source.steps(wave[:9000], False), *source.steps(wave[9000:], True)]
                encoded = torch.from_numpy(recorded.arrays[f"{stem}.encoded.{left}_{right}"])
                expected = model.network.heads[options.head](encoded)
            torch.testing.assert_close(
                torch.cat([step.final for step in steps]), expected, atol=2e-3, rtol=1e-3
            )


@settings(max_examples=8)
@given(st.integers(8000, len(SPEECH)), st.lists(st.integers(0, len(SPEECH)), max_size=12))
def test_a_cache_gives_the_offline_words_and_times_however_the_audio_is_cut(cache_aware, length, cuts):
    [offline] = cache_aware.transcribe([SPEECH[:length]])
    assert streamed(cache_aware, SPEECH[:length], cuts) == offline.words


@pytest.mark.skipif(not has_fast_int8(), reason="the kernel needs AVX2")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"conv_norm": "batch", "bias": False},
        {"positions": "absolute", "conv_norm": "fused_batch", "kernel": 1},
    ],
)
def test_all_layers_in_one_kernel_give_the_offline_frames(tmp_path, variant, precision, monkeypatch):
    encoder = CACHE_AWARE | {"width": 72, "heads": 3} | variant
    save_random(tmp_path / "model", "ctc", features={"normalize": "none"}, encoder=encoder)
    network, wave = halfstep.load(tmp_path / "model", precision=precision).network, np.tile(SPEECH, 4)
    monkeypatch.setattr("halfstep.models.conformer.model.LayerCache", None)
    with torch.no_grad():
        features, layout = network.features.packed([torch.from_numpy(wave)])
        expected, stream = (
            network.encode(features, layout, torch.float32)[0],
            network.encoder.stream(0, torch.float32),
        )
        assert len(expected) > 100
        found = torch.cat([stream(features, slice(*each)) for each in pairwise([0, 4, 8, 84, 88, None])])
    assert relative_error(found, expected) < (1e-5 if precision == "fp32" else 0.03)


@pytest.fixture
def no_pauses(monkeypatch):
    """A random transducer can emit nothing for seconds, which would end a word."""
    monkeypatch.setattr("halfstep.tasks.asr.streaming.stream._PAUSE_SECONDS", 100)


def test_words_come_before_the_end_and_each_frame_passes_a_layer_once(cache_aware, no_pauses):
    rows, stream = [], cache_aware.stream()
    layer = cache_aware.network.encoder.layers[0]
    with layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        for piece in np.split(SPEECH, every(800, SPEECH)):
            stream.push(piece)
        tentative, late = stream.tentative, stream.finish()
    assert all(word.end > 2.5 for word in late[1:]) and late[0].word.startswith(tentative[0].word)
    assert sum(rows) == cache_aware.network.frames_for(len(SPEECH)) and set(rows[:-1]) == {4}


def test_a_beam_with_phrases_streams_as_it_runs_offline(cache_aware, no_pauses):
    plain = cache_aware.transcribe([SPEECH], beam=3)[0].text.split()
    options = {"beam": 3, "boost": {" ".join(plain[1:3]).upper(): 0.01}}
    [offline] = cache_aware.transcribe([SPEECH], **options)
    assert offline.text != offline.text.lower()
    assert streamed(cache_aware, SPEECH, every(700, SPEECH), **options) == offline.words


def test_the_nearest_latency_is_taken(cache_aware, said):
    frame = cache_aware.network.seconds_per_frame
    assert [cache_aware.stream(latency=each).latency for each in (None, 0.01, 9)] == [
        4 * frame,
        frame,
        4 * frame,
    ]
    assert "the nearest of this model's" in said.text


@pytest.fixture(scope="module")
def talk(tones):
    """The tones' clips with short pauses, which a buffer must cut through."""
    clips = read_manifests([tones / "train.json"], need_text=True)
    wave = np.concatenate([np.pad(soundfile.read(each.path, dtype="float32")[0], 1000) for each in clips])
    noise = np.random.default_rng(0).normal(0, 0.003, len(wave))
    return (wave + noise).astype(np.float32), "".join(each.text for each in clips)


@pytest.mark.slow
def test_a_buffer_loses_and_repeats_nothing_at_any_rate(trained, talk):
    model, (wave, text) = halfstep.load(trained.model), talk
    words = streamed(model, wave, every(5000, wave))
    assert joined_words(words) == text and words == streamed(model, wave)
    stereo = (soxr.resample(wave, RATE, 44100)[:, None] * [20000, 30000]).astype(np.int16)
    assert joined_words(streamed(model, stereo, every(3001, stereo), sample_rate=44100)) == text

    stream, half = model.stream(), len(wave) // 2
    words = stream.push(wave[:half]) + stream.push(
        torch.tensor(soxr.resample(wave[half:], RATE, 8000)), sample_rate=8000
    )
    assert joined_words(words + stream.tentative) != text == joined_words(words + stream.finish())
    assert stream.seconds == pytest.approx(len(wave) / RATE, abs=0.001)


def test_a_pause_makes_the_last_word_final(trained, tones):
    [clip, *_] = read_manifests([tones / "train.json"], need_text=True)
    wave, stream = soundfile.read(clip.path)[0], halfstep.load(trained.model).stream()
    pause = np.random.default_rng(0).normal(0, 0.003, 9 * RATE)
    first, second = (stream.push(np.concatenate([wave, pause])) for _ in range(2))
    assert [clip.text in word.word for word in first + second] == [True, True] and stream.finish() == []
    assert second[0].end == pytest.approx(9 + 2 * len(wave) / RATE, abs=1)


@pytest.mark.parametrize("cache_aware", ["ctc"], indirect=True)
def test_a_stream_forgets_what_is_final(cache_aware):
    stream = cache_aware.stream()
    words = [word for _ in range(10) for word in stream.push(SPEECH)]
    assert len(words) > 50 and all(a.end <= b.start for a, b in pairwise(words))
    assert len(stream._loudness) < 60 and len(stream._hypothesis.tokens) < 30
    assert len(stream._source._samples) < RATE


def test_evaluate_scores_a_stream_and_warns_of_a_short_latency(trained, tones, command, said):
    status, out, _ = command("evaluate", trained.model, tones / "val.json", "--stream", "--latency", 1)
    assert status == 0 and out.startswith(f"WER {trained.metrics['val_wer']:.2%}")
    assert said.text.count("not trained for streaming") == 1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.stream(latency=0), "latency is 0"),
        (lambda model: model.stream(sample_rate=16), "sample_rate is 16"),
        (lambda model: model.stream(n_best=2), "one text"),
        (lambda model: model.stream().push(b"\0\0"), "np.frombuffer"),
        (lambda model: model.stream().push(np.full(9, np.nan)), "NaN"),
        (lambda model: ((stream := model.stream()).finish(), stream.push(SPEECH)), "is finished"),
        (lambda model: model.evaluate("a.json", latency=4), "without --stream"),
    ],
)
def test_mistakes_are_explained(trained, use, message):
    with pytest.raises(UserError, match=message):
        use(halfstep.load(trained.model))


@pytest.mark.slow
def test_transformers_streaming_model_gives_its_frames_at_each_latency(tmp_path):
    transformers = pytest.importorskip("transformers")
    parakeet = halfstep.export(save_random(tmp_path / "own", "rnnt"), tmp_path / "hf", format="transformers")
    classes = halfstep.load(parakeet).vocabulary.blank + 1
    encoder = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    encoder |= {"subsampling_conv_channels": 8, "sliding_window": 8, "default_num_lookahead_tokens": 1}
    config = transformers.NemotronAsrStreamingConfig(
        encoder_config=encoder | {"initializer_range": 0.2},
        vocab_size=classes,
        blank_token_id=classes - 1,
        decoder_hidden_size=16,
    )
    torch.manual_seed(0)
    (peer := transformers.NemotronAsrStreamingForRNNT(config).eval()).save_pretrained(parakeet)
    (extractor := transformers.NemotronAsrStreamingFeatureExtractor()).save_pretrained(parakeet)
    model, inputs = (
        halfstep.load(parakeet, device="cpu"),
        extractor(SPEECH, sampling_rate=RATE, return_tensors="pt"),
    )
    assert model.network.stream_latencies == [0.16, 1.12, 0.56, 0.08]
    for index, lookahead in enumerate([1, 13, 6, 0]):
        with torch.no_grad():
            expected = peer.encoder_projector(peer.encoder(**inputs, num_lookahead_tokens=lookahead)[0][0])
            steps = CachedFrames(model._pipeline, model._options(), index).steps(SPEECH, True)
            frames = torch.cat([step.final for step in steps])
        assert len(expected) - len(frames) in (0, 1)  # It pads the features by a frame.
        torch.testing.assert_close(frames, expected[: len(frames)], atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ctc", "tdt"])
def test_silence_ends_a_beams_doubt_and_adds_no_word(tmp_path, head):
    model = halfstep.load(save_random(tmp_path / head, head))
    stream = model.stream(boost=["lazy"])
    words = stream.push(np.pad(SPEECH, (0, 14 * RATE)))
    assert words and words[-1].start < 7 and stream.finish() == []
    assert streamed(model, np.zeros(6 * RATE), boost=["lazy"]) == []
    assert len(streamed(model, SPEECH[5000:5100])) <= 5
