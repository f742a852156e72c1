"""Recordings whose headers or channels would hide speech are read in full, or refused."""

import io
import sys
import tarfile

import numpy as np
import pytest
import soundfile

from halfstep.data.audio import decoders, joined, notices
from halfstep.data.audio.io import load_audio
from halfstep.errors import AudioError

RATE = 16000
NOISE = np.random.default_rng(0).uniform(-0.4, 0.4, (2 * RATE, 2))


def tone(hertz, seconds, rate=RATE):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate), dtype=np.float32) / rate)


def pitch(samples):
    return round(abs(np.fft.rfft(samples)).argmax() * RATE / len(samples))


def written(samples, form="WAV", subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, RATE, subtype, format=form, **options)
    return file.getvalue()


def mp3(hertz, seconds, rate=RATE, layout="mono", bit_rate=64000, header=False):
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", "mp3", options={"write_xing": str(int(header))}) as media:
        stream = media.add_stream("mp3", rate=rate, layout=layout, bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(tone(hertz, seconds, rate)[None], format="flt", layout="mono")
        frame.sample_rate = rate
        media.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def encoded(samples, form, codec, tracks=1):
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", form) as media:
        for stream in [media.add_stream(codec, RATE, layout="mono", bit_rate=32000) for _ in range(tracks)]:
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate = RATE
            media.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "clip"


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("change", [{"layout": "stereo"}, {"rate": 44100}, {"bit_rate": 16000}])
def test_joined_mp3s_are_read_to_the_end_or_refused(path, change, returns, header, said, monkeypatch):
    first = mp3(300, 6, header=header)  # It is longer than the part that shows a variable bit rate.
    path.write_bytes(first + mp3(700, 3, **change) + first * returns)
    samples = load_audio(path, RATE).samples
    assert len(samples) / RATE == pytest.approx(9 + 6 * returns, abs=0.4)
    assert pitch(samples[7 * RATE : 8 * RATE]) == 700
    assert pitch(load_audio(path, RATE, offset=7.5, duration=1).samples) == 700
    assert said.text.count("has a wrong length in its header") == header
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(AudioError, match=r"does not state its length.*halfstep\[av\]"):
        load_audio(path, RATE)


@pytest.mark.parametrize("states_bytes", [True, False])
def test_a_short_mp3_after_one_with_a_header_is_not_taken_for_a_tag(path, states_bytes, said):
    first = bytearray(mp3(300, 1, header=True))
    first[first.index(b"Info") + 7] &= 0xFF if states_bytes else 0x01
    path.write_bytes(first + mp3(700, 1, bit_rate=16000))
    assert pitch(load_audio(path, RATE).samples[-12000:-4000]) == 700
    assert "wrong length" in said.text


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("rate", [16000, 44100])
def test_tags_and_joins_of_one_format_need_no_pyav(path, rate, header, said, monkeypatch, capfd):
    path.write_bytes(mp3(300, 6, rate, header=header) * (2 - header) + b"TAG".ljust(128))
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(load_audio(path, RATE).samples) / RATE == pytest.approx(12 - 6 * header, abs=0.25)
    assert not said.text and not capfd.readouterr().err


@pytest.mark.parametrize("stated_seconds", [0, 0.5])
@pytest.mark.parametrize(
    ("form", "subtype", "endian"),
    [
        *(("WAV", each, "FILE") for each in ["PCM_U8", "PCM_16", "FLOAT", "ALAW", "MS_ADPCM", "GSM610"]),
        *((each, "PCM_24", "FILE") for each in ["WAVEX", "RF64", "AIFF", "AU", "CAF"]),
        ("WAV", "PCM_16", "BIG"),
        ("AIFF", "PCM_16", "LITTLE"),
        ("CAF", "PCM_16", "LITTLE"),
    ],
)
def test_an_unfinished_header(path, form, subtype, endian, stated_seconds, said, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    samples = np.pad(NOISE[:, : 1 if subtype == "GSM610" else 2], ((RATE, 0), (0, 0)))  # It begins silent.
    whole, early = (
        written(samples[: int(n * RATE)], form, subtype, endian=endian) for n in (3, stated_seconds)
    )
    header_bytes = len(written(samples[:0], form, subtype, endian=endian))
    path.write_bytes(whole)
    expected = load_audio(path, RATE).samples
    assert not said.text
    path.write_bytes(early[:header_bytes] + whole[header_bytes:])
    assert np.array_equal(load_audio(path, RATE).samples, expected)
    assert np.array_equal(load_audio(path, RATE, offset=2, duration=0.5).samples, expected[32000:40000])
    assert said.text.count("has a wrong length in its header") == 1


def test_an_unfinished_header_in_a_tar(tmp_path):
    (tmp_path / "a.wav").write_bytes(written(NOISE[:0]) + written(NOISE)[44:])
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(tmp_path / "a.wav", "a.wav")
    assert load_audio(tmp_path / "a.tar/a.wav", RATE, channel=1).samples == pytest.approx(
        NOISE[:, 1], abs=1e-4
    )


@pytest.mark.parametrize(
    "tail",
    [
        b"bext" + (9000).to_bytes(4, "little") + b"x" * 9000,
        b"ID3\3\0\0\0\0\x46\x28" + NOISE.tobytes()[:9000],
        b"LIST\xff\xff\0\0" + b"cut short" * 1000,
        bytes(100_000),
        NOISE.tobytes()[:500],
    ],
    ids=["chunk", "tag", "cut chunk", "zeros", "padding"],
)
def test_metadata_after_the_samples_is_not_audio(path, tail, said):
    path.write_bytes(written(NOISE) + tail)
    assert len(load_audio(path, RATE).samples) == len(NOISE) and not said.text


@pytest.mark.parametrize("form", ["WAV", "AIFF", "AU", "CAF", "NIST", "RF64", "W64", "FLAC"])
def test_joined_files_are_read_to_the_end(path, form, said, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setattr(joined, "_BLOCK_BYTES", 500)
    parts = [NOISE[:20000, 0], NOISE[:301, 1], NOISE[5000:, 1]]
    path.write_bytes(b"".join(written(part, form) for part in parts))
    whole = np.concatenate(parts)
    np.testing.assert_allclose(load_audio(path, RATE).samples, whole, atol=1e-4)
    # In SPH and W64 libsndfile reads on by itself, so an inner clip includes the later headers.
    for start in [0] if form in ("NIST", "W64") else [0, 18000, 20100, len(whole) - 4000]:
        clip = load_audio(path, RATE, offset=start / RATE, duration=0.25).samples
        np.testing.assert_allclose(clip, whole[start : start + 4000], atol=1e-4)
    assert said.messages == [f"warning: {path} is several files joined: all 3 are read, 2.96 s in all."]
    with pytest.raises(AudioError, match=r"is 2\.96 s long"):
        load_audio(path, RATE, offset=3)


@pytest.mark.parametrize("form", ["WAV", "FLAC", "OGG"])
@pytest.mark.parametrize(("rate", "channels"), [(RATE, 1), (RATE, 2), (8000, 1), (44100, 2)])
def test_joined_files_may_repeat_and_change_their_format(path, form, rate, channels, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    soundfile.write(other := io.BytesIO(), np.tile(tone(700, 2, rate)[:, None], channels), rate, format=form)
    first = written(tone(300, 1), form)  # Ogg streams that repeat have one serial number.
    path.write_bytes(first + other.getvalue() + first)
    samples = load_audio(path, RATE).samples
    assert [pitch(second) for second in samples.reshape(4, RATE)] == [300, 700, 700, 300]
    assert abs(samples[20000:40000]).max() == pytest.approx(0.3, abs=0.03)
    assert pitch(load_audio(path, RATE, offset=1.5, duration=1).samples) == 700


@pytest.mark.parametrize(("form", "codec"), [("mp4", "aac"), ("webm", "libopus"), ("asf", "wmav2")])
def test_joined_containers_are_read_to_the_end(path, form, codec):
    path.write_bytes(b"".join(encoded(tone(hertz, 1), form, codec) for hertz in (300, 700)))
    samples = load_audio(path, RATE).samples
    assert len(samples) / RATE == pytest.approx(2, abs=0.2)
    assert (pitch(samples[4000:12000]), pitch(samples[20000:28000])) == (300, 700)


def test_the_tracks_of_an_ogg_file_are_not_joined_files(path, said):
    path.write_bytes(encoded(tone(300, 1), "ogg", "libopus", tracks=2))
    assert len(load_audio(path, RATE).samples) / RATE == pytest.approx(1, abs=0.05) and not said.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gains", "expected", "is_inverted"),
    [
        ([1, -1], 1, True),
        ([0.6, -1], 0.8, True),
        ([1, 1, -1, -1], 1, True),
        ([0, 1, -1], 2 / 3, True),
        ([1, 0.5], 0.75, False),
        ([1, -0.1], 0.45, False),
        ([0, 0], 0, False),
    ],
)
def test_channels_of_opposite_polarity_do_not_cancel(path, gains, expected, is_inverted, said):
    path.write_bytes(written(NOISE[:, :1] * gains, subtype="FLOAT"))
    assert abs(load_audio(path, RATE).samples) == pytest.approx(abs(NOISE[:, 0]) * expected, abs=1e-6)
    assert ("opposite polarity" in said.text) == is_inverted
    assert load_audio(path, RATE, channel=1).samples == pytest.approx(NOISE[:, 0] * gains[1], abs=1e-6)


def test_polarity_may_change_midway(path, monkeypatch):
    monkeypatch.setattr(decoders, "BLOCK_FRAMES", 8000)
    left = NOISE[:24010, 0]  # The last block is too short to judge.
    path.write_bytes(written(np.stack([left, np.where(np.arange(24010) < 8000, left, -left)], 1)))
    assert load_audio(path, RATE).samples == pytest.approx(left, abs=1e-4)


def test_a_whole_corpus_of_such_files_does_not_flood_the_log(tmp_path, said):
    for number in range(notices.MAX_FILES_NAMED + 5):
        (path := tmp_path / f"{number}.wav").write_bytes(written(NOISE[:1000, :1] * [1, -1]))
        assert load_audio(path, RATE).samples.any()
    assert len(said.messages) == notices.MAX_FILES_NAMED and "Further files" in said.messages[-1]
