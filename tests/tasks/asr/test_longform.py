import copy
import io
import json
import os
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import halfstep
from halfstep import messages
from halfstep.data.text.vocabulary import Vocabulary
from halfstep.kernels.layout import PackedLayout
from halfstep.tasks.asr import replicas
from halfstep.tasks.asr.decoding.greedy import GreedyCtcDecoder
from halfstep.tasks.asr.longform import ChunkMerger, Window, Windowing, in_windows

RATE, LETTER = 16000, 2600


@pytest.fixture(scope="module")
def model(trained):
    return halfstep.load(trained.folder, device="cpu")


@pytest.fixture(scope="module")
def talk(tones, tmp_path_factory):
    """Two minutes of the tones' language without a pause, and its text."""
    records = [json.loads(line) for line in (tones / "train.json").read_text().splitlines()] * 7
    path = tmp_path_factory.mktemp("talk") / "talk.wav"
    soundfile.write(
        path, np.concatenate([soundfile.read(tones / r["audio_filepath"])[0] for r in records]), RATE
    )
    return path, "".join(record["text"] for record in records)


def windows_of(samples, rate, hop, block=None, window=None, context=None):
    cuts = range(block, len(samples), block) if block else []
    return list(in_windows(np.split(samples, cuts), Windowing(rate, hop).with_options(window, context)))


@given(st.integers(1, 30_000), st.sampled_from([1, 2, 8, 64]), st.integers(50, 9000))
def test_windows_cover_the_audio_on_whole_frames_whatever_its_blocks(count, hop, block):
    samples = np.random.default_rng(count).standard_normal(count, np.float32)
    windows = windows_of(samples, 100, hop, block)
    assert [(w.start, w.cut) for w in windows] == [(w.start, w.cut) for w in windows_of(samples, 100, hop)]
    assert (len(windows) == 1) == (count <= 60 * 100)
    assert windows[0].start == 0 and windows[-1].start * hop + len(windows[-1].samples) == count
    for window, following in zip(windows, [*windows[1:], None], strict=True):
        assert np.array_equal(window.samples, samples[window.start * hop :][: len(window.samples)])
        if following:
            assert following.start < window.cut < window.start + len(window.samples) // hop
            assert max(len(window.samples), len(following.samples)) < 20 * 100


def test_cuts_fall_in_pauses_and_not_in_the_silence_of_a_consonant():
    samples = np.random.default_rng(0).standard_normal(90_000, np.float32) + 5
    for stop in range(300, 90_000, 1000):
        samples[stop : stop + 80] = 5
    for pause in range(6500, 90_000, 7000):
        samples[pause : pause + 500] = 5 + (samples[pause : pause + 500] - 5) / 30
    cuts = [window.cut * 20 % 7000 for window in windows_of(samples, 1000, 20)[:-1]]
    assert len(cuts) > 5 and all(cut >= 6500 for cut in cuts)


def merged(windows, vocabulary):
    """Decodes windows, each given as its start, its cut and its frames' likeliest classes."""
    decoder = GreedyCtcDecoder(len(vocabulary.symbols))
    merger, parts = ChunkMerger(decoder, hop=1), []
    for start, cut, classes in windows:
        frames = torch.nn.functional.one_hot(torch.tensor(classes), len(vocabulary.symbols) + 1).float()
        parts += merger.add(Window(np.zeros(len(classes), np.float32), start, cut), frames)
    [hypothesis] = decoder.decode(torch.cat(parts), PackedLayout([sum(map(len, parts))]))
    return merger, hypothesis


@given(st.integers(0, 10_000))
def test_no_token_is_lost_or_doubled_when_windows_disagree_on_its_frame(seed):
    random, vocabulary = np.random.default_rng(seed), Vocabulary.from_labels("abcdefghijklmnop")
    tokens, frames = random.integers(16, size=390), np.arange(390) * 8 + 4
    windows = []
    for start in range(0, 3000, 103):
        classes = np.full(4000, 16)
        classes[frames + random.integers(-2, 3, len(frames))] = tokens
        seen = classes[start : start + 203].copy()
        if start:  # A word that the edge cuts is misread.
            seen[:8] = random.integers(17, size=8)
        if start + 103 < 3000:
            seen[-8:] = random.integers(17, size=8)
        windows.append((start, start + 153 if start + 103 < 3000 else None, seen))
    assert merged(windows, vocabulary)[1].tokens == tokens.tolist()


def test_words_on_both_sides_of_a_long_pause_stay_apart():
    vocabulary, silence = Vocabulary.from_labels("ab "), [3] * 199
    windows = [(0, 150, [0, *silence]), (100, 250, [3, *silence]), (200, None, [*silence, 1])]
    merger, hypothesis = merged(windows, vocabulary)
    merger.separate_words(hypothesis, space=2, gap=30)
    assert vocabulary.decode(hypothesis.tokens) == "a b"


def test_a_long_recording_is_read_as_its_clips_are(model, talk, tones, tmp_path):
    path, text = talk
    [transcript] = model.transcribe(path)
    assert transcript.text == text
    mixed = model.transcribe([tones / "val0.wav", path, tones / "val1.wav"], batch_size=3)
    assert [each.text for each in mixed] == [
        *(each.text for each in model.transcribe(tones / "val0.wav")),
        text,
        *(each.text for each in model.transcribe(tones / "val1.wav")),
    ]
    line = {"audio_filepath": str(path), "offset": 100 * LETTER / RATE, "duration": 65, "text": text[100:500]}
    (tmp_path / "part.json").write_text(json.dumps(line))
    assert model.evaluate(tmp_path / "part.json")["cer"] == 0


def test_joined_frames_are_where_those_of_the_whole_recording_are(model, talk):
    wave = torch.from_numpy(soundfile.read(talk[0], dtype="float32")[0])
    with torch.no_grad():
        whole = model.network(wave).argmax(1)
    joined = model.log_probs(talk[0]).argmax(1)
    assert len(joined) == len(whole) == model.network.frames_for(len(wave))
    assert (joined == whole).float().mean() > 0.98 > (joined[1:] == whole[:-1]).float().mean() + 0.1


@pytest.mark.parametrize("family", ["citrinet_bpe", "conformer_old", "fastconformer_bpe"])
def test_every_stride_gives_the_frames_of_the_whole_at_any_batch_size(shared, family, talk, tmp_path):
    model = halfstep.load(shared / "nemo/models" / family / "model.nemo", device="cpu")
    soundfile.write(tmp_path / "talk.wav", soundfile.read(talk[0], frames=61 * RATE + 77)[0], RATE)
    assert len(model.log_probs(tmp_path / "talk.wav")) == model.network.frames_for(61 * RATE + 77)
    alone, together = (model.transcribe(tmp_path / "talk.wav", batch_size=size)[0] for size in (1, 32))
    assert alone.text == together.text != ""


def test_times_are_right_to_the_end_of_a_long_recording(model, talk):
    # With these labels every tone is a word.
    chinese = halfstep.Recognizer(model.network, Vocabulary.from_labels(" 一二三"))
    [transcript] = chinese.transcribe(talk[0])
    assert "".join(word.word for word in transcript.words) == transcript.text
    starts = (np.arange(len(talk[1])) * LETTER + 500) / RATE
    times = np.array([(word.start, word.end) for word in transcript.words])
    assert np.abs(times - np.stack([starts, starts + 0.1], axis=1)).max() < 0.08


def test_an_error_late_in_a_recording_marks_that_recording_alone(model, talk, tones, tmp_path):
    samples = soundfile.read(talk[0])[0]
    samples[-5] = np.nan
    soundfile.write(tmp_path / "late.wav", samples, RATE, "FLOAT")
    late, good = model.transcribe([tmp_path / "late.wav", tones / "val0.wav"])
    assert "late.wav is damaged" in late.error and not late.words
    assert good.text == model.transcribe(tones / "val0.wav")[0].text
    with pytest.raises(halfstep.UserError, match=r"late\.wav is damaged"):
        model.log_probs(tmp_path / "late.wav")


def peak_bytes(function):
    """Of Python's objects and NumPy's arrays."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["iter_transcripts", "evaluate"])
def test_memory_is_flat_on_a_large_manifest(model, tmp_path, command):
    soundfile.write(tmp_path / "blip.wav", np.zeros(400), RATE)
    line = json.dumps({"audio_filepath": "blip.wav", "text": "a", "notes": "x" * 10_000})
    peaks = []
    for lines in (80, 320):
        (tmp_path / "data.json").write_text("\n".join([line] * lines))
        peaks.append(peak_bytes(lambda: all(getattr(model, command)(tmp_path / "data.json"))))
    assert peaks[1] < 1.3 * peaks[0]


def test_a_manifest_is_scored_alike_from_a_pipe_and_with_one_note(model, tones, tmp_path, said):
    line = {"audio_filepath": str(tones / "val0.wav"), "text": "abc"}
    data = "\n".join(map(json.dumps, [line, line, line | {"_skipme": 1}]))
    (tmp_path / "data.json").write_text(data)
    scores = model.evaluate(tmp_path / "data.json")
    assert scores["utterances"] == 2 and said.text.count("leaving out 1 line") == 1
    reader, writer = os.pipe()
    os.write(writer, data.encode())
    os.close(writer)
    assert model.evaluate(f"/dev/fd/{reader}") == scores
    os.close(reader)


def test_results_come_before_later_files_are_read(model, tones, tmp_path):
    late = tmp_path / "late.wav"
    transcripts = model.iter_transcripts([*[tones / "val0.wav"] * 50, late])
    first = next(transcripts)
    late.write_bytes((tones / "val0.wav").read_bytes())
    assert [each.text for each in transcripts] == [first.text] * 50


def test_replicas_share_the_batches_and_change_nothing(model, talk, tones):
    networks, used = [copy.deepcopy(model.network) for _ in range(3)], set()
    for network in networks:
        network.head.register_forward_hook(lambda head, *_: used.add(head))
    several = halfstep.Recognizer(networks[0], model.vocabulary, replicas=networks[1:])
    sources = [tones / "val.json", "missing.wav", talk[0], tones / "train.json"]
    assert several.transcribe(sources, batch_size=2) == model.transcribe(sources, batch_size=2)
    assert len(used) == 3


def test_devices_are_gpus(trained, model, said, monkeypatch):
    halfstep.load(trained.folder, device="cpu", devices=2)
    assert "already uses all the cores" in said.text
    with pytest.raises(halfstep.UserError, match="devices is 0"):
        halfstep.load(trained.folder, devices=0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(type(model.network), "to", lambda _, device: str(device))
    assert replicas.replicas_of(model.network, torch.device("cuda", 1), 2) == ["cuda:0"]
    assert replicas.replicas_of(model.network, torch.device("cuda", 1), 8) == ["cuda:0", "cuda:2"]
    assert "finds 3 GPUs" in said.text


@pytest.mark.parametrize("prints_on_terminal", [False, True])
def test_the_bar_moves_within_a_recording(model, talk, monkeypatch, prints_on_terminal):
    bar, shown = messages.Progress, []
    monkeypatch.setattr(messages, "console", Console(file=io.StringIO(), force_terminal=True))
    monkeypatch.setattr("sys.stdout.isatty", lambda: prints_on_terminal)
    monkeypatch.setattr(bar, "update", lambda self, _, **state: shown.append((self, state)))
    for _ in model.iter_transcripts(talk[0]):
        assert shown[-1][0].live.is_started != prints_on_terminal
    shares = [state["completed"] for _, state in shown]
    assert shares == sorted(set(shares)) and len(shares) > 8 and shares[0] < 0.2 and shares[-1] == 1
    assert f"0:02:{round(len(talk[1]) * LETTER / RATE) - 120:02} of audio" in shown[-1][1]["description"]
