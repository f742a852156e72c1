import pytest
import soundfile

from halfstep.data.audio.manifest import iter_manifest
from halfstep.data.prepare import demo


@pytest.mark.slow
def test_the_synthetic_corpus_is_repeatable_and_tests_on_other_voices(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_UTTERANCES", {"train": 52, "test": 8})
    first, second = (demo.write_demo_corpus(tmp_path / name) for name in "ab")
    train, test = (list(iter_manifest(path, need_text=True)) for path in first)
    voices = [{utterance.fields["speaker"] for utterance in split} for split in (train, test)]
    assert list(map(len, voices)) == [26, 4]
    assert voices[0].isdisjoint(voices[1])
    assert len({word for utterance in train for word in utterance.text.split()}) == 10
    for utterance in train + test:
        assert 2 <= len(utterance.text.split()) <= 5
        assert soundfile.info(utterance.path).duration == utterance.duration
    for name in ("test.json", "test/0007.wav"):
        assert (first[0].parent / name).read_bytes() == (second[0].parent / name).read_bytes()


def test_the_stored_voices_are_small():
    assert sum(path.stat().st_size for path in demo.DIGITS_FOLDER.iterdir()) < 1_500_000
