import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from helpers import metric_rows
from hypothesis import given
from hypothesis import strategies as st

from halfstep.data.audio.augment import WaveAugmenter
from halfstep.data.audio.augment_config import AugmentConfig
from halfstep.data.audio.effects import a_law
from halfstep.data.audio.io import change_speed
from halfstep.errors import UserError

RATE = 16000


def tone(hz, seconds=1.0, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def hiss(seconds, rate=RATE, channels=1):
    return np.random.default_rng(1).normal(0, 0.1, (round(seconds * rate), channels))


def decibels(signal, noise):
    return 10 * np.log10(np.mean(np.square(signal, dtype=float)) / np.mean(np.square(noise, dtype=float)))


def strongest_hz(wave):
    return round(np.abs(np.fft.rfft(wave)).argmax() * RATE / len(wave))


def snr(db):
    return {"min_snr_db": db, "max_snr_db": db}


def augmenter(*effects):
    return WaveAugmenter(AugmentConfig(effects=effects), RATE)


SPEECH = tone(440)
SPEECH.flags.writeable = False


def apply(*effects, wave=SPEECH, seed=0):
    return augmenter(*effects).apply(wave, np.random.default_rng(seed))


@pytest.fixture
def sounds(tmp_path):
    """Writes a recording and its manifest, and gives the settings that name them."""

    def write(samples, name="sound.wav", rate=RATE, **fields):
        soundfile.write(tmp_path / name, samples, rate, "FLOAT" if name.endswith(".wav") else None)
        (manifest := tmp_path / f"{name}.json").write_text(json.dumps({"audio_filepath": name, **fields}))
        return {"manifests": [str(manifest)]}

    return write


@pytest.fixture
def every_effect(sounds):
    noise, room = sounds(hiss(0.7)), sounds(hiss(0.05)[:, 0] * np.geomspace(1, 0.01, 800), "room.wav")
    return [
        *({"kind": kind} for kind in ("speed", "gain", "shift", "white_noise", "transcode")),
        {"kind": "pad", "max_end_seconds": 0.01},
        {"kind": "noise", **noise},
        {"kind": "noise", "fill": True, **noise},
        {"kind": "looped_noise", "level_db": -25, **noise},
        {"kind": "impulse", **room},
        {"kind": "room", "impulses": room, "foreground": [noise], "background": [noise]},
        {"kind": "room", "impulses": room, "foreground": [noise], "reverberate_foreground": True},
    ]


@pytest.mark.parametrize("choices", [0, 3])
def test_speed_alone_draws_a_probability_and_then_a_factor(choices):
    speed = WaveAugmenter(AugmentConfig(speed={"probability": 0.5, "choices": choices}), RATE)
    ours, plain = np.random.default_rng(5), np.random.default_rng(5)
    for _ in range(10):
        factor = 1
        if plain.random() < 0.5:
            factor = plain.choice([0.9, 1, 1.1]) if choices else 0.9 + plain.random() * (1.1 - 0.9)
        assert np.array_equal(speed.apply(SPEECH, ours), change_speed(SPEECH, factor, RATE))
    assert ours.random() == plain.random()


def test_gain_shift_pad_and_white_noise():
    assert np.allclose(apply({"kind": "gain", "min_db": 20, "max_db": 20}), 10 * SPEECH)
    assert np.array_equal(apply({"kind": "shift", "min_ms": 2, "max_ms": 2}), [*SPEECH[32:], *[0] * 32])
    assert np.array_equal(apply({"kind": "shift", "min_ms": -2, "max_ms": -2}), [*[0] * 32, *SPEECH[:-32]])
    assert np.array_equal(apply({"kind": "shift", "min_ms": -2e3, "max_ms": -3e3}), np.zeros(RATE))
    padded = apply({"kind": "pad", "min_end_seconds": 0.5, "max_end_seconds": 0.5, "value": 0.25})
    assert np.array_equal(padded, [*SPEECH, *[0.25] * 8000])
    added = apply({"kind": "white_noise", "min_db": -40, "max_db": -40}) - SPEECH
    assert added.std() == pytest.approx(0.01, rel=0.03)


def test_effects_keep_their_order_and_their_chance():
    louder = {"kind": "gain", "min_db": 20, "max_db": 20}
    pad = {"kind": "pad", "min_end_seconds": 1, "max_end_seconds": 1, "value": 0.01}
    assert [apply(pad, louder)[-1], apply(louder, pad)[-1]] == pytest.approx([0.1, 0.01])
    sometimes, rng = augmenter({**louder, "probability": 0.2}), np.random.default_rng(0)
    assert 160 < sum(sometimes.apply(SPEECH, rng) is not SPEECH for _ in range(1000)) < 240


@pytest.mark.parametrize(
    "effect", [{"kind": "noise"}, {"kind": "noise", "fill": True}, {"kind": "looped_noise"}]
)
@pytest.mark.parametrize(
    ("name", "rate", "channels", "seconds"),
    [("a.wav", RATE, 1, 1), ("a.flac", 44100, 2, 2.5), ("a.wav", 8000, 1, 40), ("a.mp3", 22050, 1, 2)],
)
def test_noise_has_the_ratio_asked_for(sounds, effect, name, rate, channels, seconds):
    noise = sounds(hiss(seconds, rate, channels), name, rate)
    added = apply({**effect, **noise, **snr(7)}) - SPEECH
    assert decibels(SPEECH, added) == pytest.approx(7, abs=0.2)


def test_a_short_noise_lies_anywhere_or_fills_the_clip(sounds):
    noise = {**sounds(np.full(4000, 0.5)), **snr(10)}
    places = [np.flatnonzero(apply({"kind": "noise", **noise}, seed=seed) != SPEECH) for seed in range(5)]
    assert {(len(place), np.ptp(place)) for place in places} == {(4000, 3999)}
    assert len({place[0] for place in places}) == 5
    assert (apply({"kind": "noise", "fill": True, **noise}) != SPEECH).all()
    looped = apply({"kind": "looped_noise", **noise}) != SPEECH
    assert np.array_equal(looped, np.repeat([True, False, True, False], 4000))


def test_the_pauses_of_a_noise_stay_quiet_and_its_gain_is_limited(sounds):
    noise = {"kind": "noise", **sounds(np.repeat([0.001, 0.5], [9 * RATE, RATE])), **snr(0)}
    assert (apply(noise) - SPEECH).mean() == pytest.approx(0.001 * SPEECH.std() / 0.025**0.5, rel=1e-3)
    assert (apply({**noise, "max_gain_db": -20}) - SPEECH).mean() == pytest.approx(0.0001, rel=1e-2)


def test_only_the_segment_that_a_line_names_is_used(sounds):
    three = np.concatenate([tone(1000, 2), tone(2000, 2), tone(3000, 2)])
    noise = {"kind": "noise", **sounds(three, offset=2, duration=2)}
    assert {strongest_hz(apply(noise, seed=seed) - SPEECH) for seed in range(10)} == {2000}


def test_a_long_noise_is_not_read_whole(sounds):
    noise = sounds(np.tile(hiss(10), (60, 1)))
    tracemalloc.start()
    apply({"kind": "noise", **noise}, {"kind": "room", "foreground": [noise]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * RATE * 4 / 3


@pytest.mark.parametrize("options", [False, True])
@pytest.mark.parametrize("length", [50, 1000])
def test_an_impulse_response_is_convolved(sounds, options, length):
    response, wave = hiss(0.02)[:, 0] + 0.05, SPEECH[:length]
    response[70] = -0.9
    impulse = {"kind": "impulse", **sounds(response), "remove_offset": options, "remove_delay": options}
    expected = np.convolve(wave, response - options * response.mean())[70 * options :][:length]
    assert np.allclose(apply(impulse, wave=wave), expected / np.abs(expected).max(), atol=1e-5)


def test_a_response_that_arrives_too_late_leaves_the_clip(sounds):
    late = {"kind": "impulse", **sounds(np.repeat([0, 0.5], [12000, 10]))}
    wave = np.pad(SPEECH, (8000, 0))[:RATE]
    assert np.array_equal(apply(late, wave=wave), wave)


def test_a_room_measures_its_noises_against_the_reverberated_speech(sounds):
    impulses = sounds(np.array([0, 0, 0.1, 0]), "room.wav")
    room = {"kind": "room", "impulses": impulses, "impulse_probability": 1}
    decoded, steady = SPEECH / SPEECH.max(), sounds(np.full(3 * RATE, 0.2))
    added = apply({**room, "background": [{**steady, **snr(20)}]}) - decoded
    assert np.allclose(added, decoded.std() / 10, atol=1e-5)
    bursts = {**room, "foreground": [{**steady, **snr(20)}], "max_bursts": 3, "max_burst_seconds": 0.1}
    layers = np.array([apply(bursts, seed=seed) - decoded for seed in range(100)]) / (decoded.std() / 10)
    assert np.allclose(layers, layers.round(), atol=1e-3)
    assert layers.mean() == pytest.approx(2 * 0.05, rel=0.2)


def test_a_room_chooses_noises_by_the_clips_rate(sounds):
    rates = {1000: 8000, 2000: 16000, 3000: 16000}
    noises = [{**sounds(tone(hz), f"{hz}.wav"), "source_rate": rate} for hz, rate in rates.items()]
    room, rng = augmenter({"kind": "room", "background": noises}), np.random.default_rng(0)
    for rate, expected in {8000: {1000}, 44100: {2000, 3000}, None: {2000, 3000}}.items():
        assert {strongest_hz(room.apply(SPEECH, rng, rate) - SPEECH) for _ in range(12)} == expected


def test_a_law_is_that_of_g711():
    samples = np.arange(-32767, 32768)
    steps = 2 ** np.maximum(np.frexp(np.abs(samples))[1] - 5, 4)
    expected = np.where(samples < 0, -1, 1) * (np.abs(samples) // steps + 0.5) * steps
    assert len(set(expected)) == 256
    assert np.array_equal(a_law((samples / 32768).astype(np.float32)) * 32768, expected)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_g711_keeps_the_telephone_band(rate):
    line = WaveAugmenter(AugmentConfig(effects=[{"kind": "transcode", "codecs": ["g711"]}]), rate)

    def loss(hz):
        wave = tone(hz, rate=rate)
        return decibels(wave, line.apply(wave, np.random.default_rng(0)))

    assert [loss(75), loss(300), loss(1000), loss(3400)] == pytest.approx([24.1, 3, 0, 3], abs=0.3)
    assert rate == 8000 or loss(5000) > 35


def test_ogg_is_lossy_and_in_step():
    loud = 5 * (tone(440) + tone(1234))
    decoded, expected = (
        apply({"kind": "transcode", "codecs": ["ogg"]}, wave=loud),
        0.8 * loud / np.abs(loud).max(),
    )
    assert 15 < decibels(expected, decoded - expected) < 60


def test_threads_and_copies_give_the_same_result(every_effect):
    original = augmenter(*({**effect, "probability": 0.5} for effect in every_effect))
    copy = pickle.loads(pickle.dumps(original))
    expected = [original.apply(SPEECH[:4000], np.random.default_rng(seed)) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(
            pool.map(lambda seed: copy.apply(SPEECH[:4000], np.random.default_rng(seed)), range(16))
        )
    assert all(map(np.array_equal, actual, expected))
    assert len({wave.tobytes() for wave in actual}) == 16


def test_any_clip_gives_finite_samples(every_effect):
    augmenters = {index: augmenter(effect) for index, effect in enumerate(every_effect)}

    @given(
        st.sampled_from([1, 2, 161, 12000]), st.sampled_from([0, 1e-40, 1e-20, 1, 3e4]), st.integers(0, 99)
    )
    def check(length, scale, seed):
        wave = (hiss(1)[:length, 0] * scale).astype(np.float32)
        wave.flags.writeable = False
        for index, one in augmenters.items():
            changed = one.apply(wave, np.random.default_rng(seed))
            assert changed.dtype == np.float32
            assert np.isfinite(changed).all()
            assert len(changed) == length or every_effect[index]["kind"] in ("speed", "pad")

    check()


def effects_of(recordings):
    room = {"impulses": recordings, "foreground": [recordings], "background": [recordings]}
    return [
        *({"kind": kind, **recordings} for kind in ("noise", "looped_noise", "impulse")),
        {"kind": "noise", "fill": True, **recordings},
        {"kind": "room", "reverberate_foreground": True, **room},
    ]


def test_silent_recordings_change_nothing(sounds):
    assert np.array_equal(apply(*effects_of(sounds(np.zeros(2 * RATE)))), SPEECH)


def test_a_recording_that_fails_later_is_named_once(sounds, tmp_path, said):
    everything, rng = augmenter(*effects_of(sounds(hiss(2)))), np.random.default_rng(0)
    (tmp_path / "sound.wav").unlink()
    assert all(np.array_equal(everything.apply(SPEECH, rng), SPEECH) for _ in range(3))
    assert said.text.count("sound.wav.json, line 1: ") == 1
    assert "does not exist" in said.text


def test_bad_recordings_are_refused_together(sounds, tmp_path):
    sounds(hiss(2), "cut.flac")
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:20000])
    noise = sounds(hiss(1))
    lines = [
        {},
        {"audio_filepath": "gone.wav"},
        {"audio_filepath": "cut.flac"},
        {"duration": 1000},
        {"offset": 2},
    ]
    text = "\n".join(json.dumps({"audio_filepath": "sound.wav", **line}) for line in lines)
    (tmp_path / "sound.wav.json").write_text(text)
    errors = r"4 of the 5 .*line 2.*not exist.*line 3.*truncated.*line 4.*in seconds.*line 5.*past its end"
    with pytest.raises(UserError, match=f"(?s){errors}"):
        augmenter({"kind": "noise", **noise})
    with pytest.raises(UserError, match=r"none\.json does not exist"):
        augmenter({"kind": "room", "impulses": {"manifests": [str(tmp_path / "none.json")]}})


@pytest.mark.slow
def test_a_run_uses_the_effects_whatever_the_number_of_threads(train, sounds):
    effects = f"+augment.effects=[{{kind: noise, manifests: '{sounds(hiss(2))['manifests'][0]}'}}]"
    runs = {"one": [effects, "+data.workers=0"], "two": [effects, "+data.workers=2"], "plain": []}
    one, two, plain = (
        [row["loss"] for row in metric_rows(train(*overrides, out=name, max_steps=3).folder)]
        for name, overrides in runs.items()
    )
    assert one == two != plain
