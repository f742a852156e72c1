import json
import os

import pytest


@pytest.fixture
def piped():
    """As a shell's `<(cat FILE)`."""
    readers = []

    def pipe(path):
        reader, writer = os.pipe()
        os.write(writer, path.read_bytes())
        os.close(writer)
        readers.append(reader)
        return f"/dev/fd/{reader}"

    yield pipe
    for reader in readers:
        os.close(reader)


def test_manifests_and_audio_are_transcribed_from_pipes(command, piped, trained, tones, monkeypatch):
    files = [tones / "val.json", tones / "train0.wav"]
    expected = command("transcribe", trained.model, *files)[1]
    monkeypatch.chdir(tones)
    assert command("transcribe", trained.model, *map(piped, files))[:2] == (0, expected)
    assert len(expected.split()) == 8


def test_subtitles_of_a_piped_manifest(command, piped, trained, tones, tmp_path):
    (line := tmp_path / "one.json").write_text(json.dumps({"audio_filepath": str(tones / "val0.wav")}))
    expected = command("transcribe", trained.model, line, "--format", "srt")[1]
    assert command("transcribe", trained.model, piped(line), "--format", "srt")[1] == expected != ""


def test_check_tells_a_piped_manifest_from_a_config(command, piped, tones, tmp_path, monkeypatch):
    assert "task: ctc" in command("check", piped(tones / "tiny.yaml"))[1]
    monkeypatch.chdir(tmp_path)
    status, _, errors = command("check", piped(tones / "val.json"))
    assert status == 2 and errors.count("start from the working directory") == 1
    monkeypatch.chdir(tones)
    status, out, _ = command("check", piped(tones / "val.json"))
    assert status == 0 and "utterances: 7" in out
