import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from halfstep.data.audio.manifest import read_manifests
from halfstep.data.prepare import entries
from halfstep.data.prepare.common_voice import _by_speaker, prepare_common_voice
from halfstep.data.prepare.entries import Entry
from halfstep.errors import UserError

HEADERS = {
    "2019": "client_id path sentence up_votes down_votes age gender accent",
    "2024": "client_id path sentence_id sentence sentence_domain up_votes down_votes age locale segment",
}
SENTENCES = ['"It begins', "Goes on.", 'And ends."', '"Whole"', 'He said "no".', "Six", "Goes on.", "Eight"]
SPEAKERS = ["ann", "ann", "ann", "bob", "cat", "dan", "dan", "bob"]
TABLES = {
    "train": [0, 2],
    "dev": [3],
    "test": [1, 4],
    "validated": range(8),
    "other": [5],
    "invalidated": [6],
}


@pytest.fixture
def release(tmp_path):
    def make(tables=TABLES, year="2024"):
        (folder := tmp_path / "download/cv-corpus-17.0/xx").joinpath("clips").mkdir(parents=True)
        columns = HEADERS[year].split()
        for number in range(8):
            soundfile.write(folder / f"clips/{number}.mp3", np.zeros(4000), 16000, format="WAV")
        for name, numbers in tables.items():
            rows = [dict(zip(columns, columns, strict=True))]
            for number in numbers:
                sentence = '"He said ""no""."' if number == 4 else SENTENCES[number]
                path = f"{number}" if year == "2019" else f"{number}.mp3"
                rows.append({"client_id": SPEAKERS[number], "path": path, "sentence": sentence})
            text = "".join("\t".join(row.get(column, "") for column in columns) + "\n" for row in rows)
            (folder / f"{name}.tsv").write_text(text)
        return folder

    return make


def clips_in(manifests):
    splits = {name: read_manifests([path], need_text=True) for name, path in manifests.items()}
    for line in (line for lines in splits.values() for line in lines):
        number = int(Path(line.path).stem)
        assert (line.text, line.fields["speaker"]) == (SENTENCES[number], SPEAKERS[number])
        assert line.duration == soundfile.info(line.path).duration
    return {name: [int(Path(line.path).stem) for line in lines] for name, lines in splits.items()}


@pytest.mark.parametrize("year", HEADERS)
@pytest.mark.parametrize("form", ["language", "download", "archive"])
def test_a_release_keeps_its_own_splits(release, tmp_path, form, year):
    source = release(year=year) if form == "language" else release(year=year).parents[1]
    if form == "archive":
        source = Path(shutil.make_archive(tmp_path / "xx", "gztar", source))
    assert clips_in(prepare_common_voice(source, tmp_path / "dest")) == {
        name: TABLES[name] for name in ("train", "dev", "test")
    }


def test_all_validated_clips_but_those_of_held_out_speakers_and_sentences(release, command, tmp_path):
    status, out, _ = command("prepare", "common-voice", release(), tmp_path, "--all-validated")
    assert status == 0 and clips_in({"train": out.split()[0]}) == {"train": [5]}


@pytest.mark.parametrize("others", [{}, {"train": [], "dev": [], "test": []}])
def test_validated_clips_alone_are_divided_by_speaker(release, tmp_path, others):
    splits = clips_in(prepare_common_voice(release({"validated": range(8), **others}), tmp_path))
    assert splits["dev"] == [4] and splits["test"] in ([3, 7], [5, 6]) and len(splits["train"]) == 5


@given(st.lists(st.integers(1, 30), min_size=1, max_size=40))
def test_no_speaker_is_in_two_splits(sizes):
    clips = [Entry(Path(), "a", "", str(speaker)) for speaker, size in enumerate(sizes) for _ in range(size)]
    splits = _by_speaker(clips)
    assert list(splits) == ["train", "dev", "test"][: len(sizes)]
    assert sum(map(len, splits.values())) == len(clips)
    assert sum(len({clip.speaker for clip in split}) for split in splits.values()) == len(sizes)
    assert len(splits["train"]) == max(map(len, splits.values()))


def test_what_is_missing_or_broken_is_named_and_left_out(release, tmp_path, said):
    folder = release({"train": range(4)})
    (folder / "clips/0.mp3").unlink()
    (folder / "clips/1.mp3").write_bytes(b"")
    with (folder / "train.tsv").open("a") as table:
        table.write("dan\t5.mp3\tid\tHalf a\nsentence\t\t2\t0\t\t\t\n")
    assert clips_in(prepare_common_voice(folder, tmp_path)) == {"train": [2, 3]}
    for part in ("line 2: ", "0.mp3 is not there", "1.mp3 is empty", "line break inside", "line 6"):
        assert part in said.text


def test_a_large_split_takes_the_stated_lengths(release, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "MAX_LINES_OPENED", 1)
    (release() / "clip_durations.tsv").write_text("clip\tduration[ms]\n0.mp3\t260\n3.mp3\t260\n")
    manifests = prepare_common_voice(tmp_path / "download", tmp_path)
    lines = read_manifests([manifests["train"], manifests["dev"]], need_text=True)
    assert [line.duration for line in lines] == [0.26, 0.25, 0.25]


def test_a_wrong_source_is_explained(release, tmp_path):
    folder = release()
    archive = Path(shutil.make_archive(tmp_path / "xx", "gztar", folder))
    archive.write_bytes(archive.read_bytes()[:-200])
    (shutil.copytree(folder, folder.with_name("yy")) / "train.tsv").write_text("file\ttext\na\tb")
    for source, message in {
        archive: "truncated",
        folder.parent: "several languages",
        folder / "clips": "no validated.tsv",
        folder.with_name("yy"): "needs the columns path and sentence",
    }.items():
        with pytest.raises(UserError, match=message):
            prepare_common_voice(source, tmp_path / "dest")


@pytest.mark.slow
def test_the_real_sample_trains(shared, train, tmp_path):
    manifests = prepare_common_voice(shared / "data/common_voice_fa", tmp_path)
    splits = [read_manifests([path], need_text=True) for path in manifests.values()]
    assert list(manifests) == ["train", "dev", "test"] and sum(map(len, splits)) == 83
    assert sum(len({line.fields["speaker"] for line in split}) for split in splits) == 9
    assert train(train=manifests["test"], val=manifests["dev"], max_steps=1).metrics["val_loss"] > 0
