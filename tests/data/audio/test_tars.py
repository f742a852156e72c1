import gzip
import json
import shutil
import tarfile

import numpy as np
import pytest
import soundfile
from helpers import assert_same_weights

import halfstep
from halfstep.data.audio import tars
from halfstep.data.audio.config import SpeechSplit
from halfstep.data.audio.corpus import check_manifest
from halfstep.data.audio.io import load_audio
from halfstep.data.audio.manifest import read_manifests, write_manifest
from halfstep.data.audio.splits import open_split
from halfstep.errors import AudioError, UserError

MANIFEST = "tarred_audio_manifest.json"


def write_tarred(records, source, folder, shards):
    """The layout of NeMo's convert_to_tarred_audio_dataset.py."""
    (folder / "sharded_manifests").mkdir(parents=True)
    everything = []
    for shard, part in enumerate(np.array_split(records, shards)):
        lines, seen = [], []
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as tar:
            for record in part:
                path = source / record["audio_filepath"]
                stem = str(path.with_suffix("")).replace("/", "_").replace(".", "_")
                if not (repeats := seen.count(stem)):
                    tar.add(path, stem + path.suffix)
                seen.append(stem)
                name = stem + f"-sub{repeats}" * (repeats > 0) + path.suffix
                lines.append(record | {"audio_filepath": name, "shard_id": shard})
        write_manifest(folder / "sharded_manifests" / f"manifest_{shard}.json", lines)
        everything += lines
    write_manifest(folder / MANIFEST, everything)
    return folder


def records_of(manifest):
    return [json.loads(line) for line in manifest.read_text().splitlines()]


@pytest.fixture
def tarred(tones, tmp_path):
    return write_tarred(records_of(tones / "train.json"), tones, tmp_path / "tarred", 3)


def decoded(manifests, tars=()):
    utterances = read_manifests(map(str, manifests), need_text=True, tars=list(map(str, tars)))
    return [
        load_audio(u.path, 16000, offset=u.offset, duration=u.duration).samples.tobytes() for u in utterances
    ]


def opened(manifest, *tars):
    split = SpeechSplit(manifests=[str(manifest)], tars=list(map(str, tars)))
    return open_split(split, 16000, name="train", spelling=str)


@pytest.mark.parametrize("manifest", [MANIFEST, "sharded_manifests/manifest__OP_0..2_CL_.json"])
@pytest.mark.parametrize("tars", [[], ["audio_{0..2}.tar"], ["audio_2.tar", "audio_(0..1).tar"]])
def test_tarred_audio_equals_the_files(tones, tarred, manifest, tars):
    assert decoded([tarred / manifest], [tarred / tar for tar in tars]) == decoded([tones / "train.json"])


def test_without_shard_ids_and_with_other_names(tones, tarred, tmp_path):
    for shard in range(3):
        (tarred / f"audio_{shard}.tar").rename(tmp_path / f"part{shard:02}.tar")
    lines = [record | {"shard_id": None} for record in records_of(tarred / MANIFEST)]
    write_manifest(
        tmp_path / "all.json",
        [line | {"audio_filepath": f"/old/{line['audio_filepath'][:-3]}mp3"} for line in lines],
    )
    for manifest in (tmp_path / "all.json", tarred / MANIFEST):
        assert decoded([manifest], [tmp_path / "part{00..02}.tar"]) == decoded([tones / "train.json"])


def test_buckets_and_loose_files_together(tones, tarred, tmp_path):
    other = write_tarred(records_of(tones / "val.json"), tones, tmp_path / "bucket2", 2)
    shutil.copy(other / MANIFEST, tmp_path / "far.json")
    manifests = [tarred / MANIFEST, tmp_path / "far.json", tones / "val.json"]
    expected = decoded([tones / "train.json", tones / "val.json", tones / "val.json"])
    assert decoded(manifests, [other / "audio_{0..1}.tar", tarred / "audio_{0..2}.tar"]) == expected


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize("read_whole", [0, 2**30])
def test_several_clips_of_one_recording(tmp_path, monkeypatch, suffix, read_whole, said):
    monkeypatch.setattr(tars, "_READ_WHOLE_BYTES", read_whole)
    soundfile.write(tmp_path / f"call.{suffix}", np.random.default_rng(0).uniform(-0.3, 0.3, 80000), 16000)
    line = {"audio_filepath": f"call.{suffix}", "duration": 1.0, "text": "a"}
    records = [
        line | {"offset": 0},
        line | {"offset": 3.5},
        line | {"_skipme": "noisy"},
        line | {"offset": 2},
    ]
    write_manifest(tmp_path / "loose.json", records)
    folder = write_tarred(records, tmp_path, tmp_path / "tarred", 1)
    assert len(set(clips := decoded([folder / MANIFEST]))) == 3 and clips == decoded(
        [tmp_path / "loose.json"]
    )
    assert '1 line marked "_skipme"' in said.text


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tar: tar.unlink(), r"shard .*audio_1.tar does not exist"),
        (lambda tar: cut(tar, 50_000), "audio_1.tar is truncated"),
        (lambda tar: cut(tar, 5 * tarfile.RECORDSIZE), "audio_1.tar is truncated"),
        (lambda tar: cut(tar, 0), "audio_1.tar is damaged, or is not a tar"),
        (lambda tar: tar.write_bytes(gzip.compress(tar.read_bytes())), "audio_1.tar is compressed"),
        (lambda tar: tar.rename(f"{tar}.gz"), "audio_1.tar.gz is compressed"),
        (lambda tar: shutil.copy(tar.with_name("audio_0.tar"), tar), "line 9: .*audio_1.tar has no member"),
    ],
)
def test_an_invalid_shard_is_named(tarred, spoil, message):
    spoil(tarred / "audio_1.tar")
    for named in ([], [tarred / "audio_{0..2}.tar"]):
        with pytest.raises(UserError, match=message):
            opened(tarred / MANIFEST, *named)
    assert all("audio_1.tar" in problem for problem in check_manifest(tarred / MANIFEST)["problems"] or [""])


def test_a_tar_that_is_cut_between_members_is_noticed(tarred):
    with tarfile.open(tarred / "audio_0.tar") as tar:
        first, second = tar.getmembers()[:2]
    cut(tarred / "audio_0.tar", second.offset)
    assert len(load_audio(tarred / "audio_0.tar" / first.name, 16000).samples)
    with pytest.raises(AudioError, match="truncated"):
        load_audio(tarred / "audio_0.tar" / second.name, 16000)


def test_patterns_that_miss(tarred):
    with pytest.raises(UserError, match="lines 16-22: its recording is in none of the tars"):
        opened(tarred / MANIFEST, tarred / "audio_{0..1}.tar")
    with pytest.raises(UserError, match="2 of the 5 manifests"):
        opened(tarred / "sharded_manifests/manifest_{0..4}.json")
    with pytest.raises(UserError, match="not local files"):
        opened(tarred / MANIFEST, "pipe:cat audio_0.tar")


def test_a_large_set_indexes_only_a_few_shards(tones, tmp_path, monkeypatch):
    monkeypatch.setattr("halfstep.data.audio.splits.MAX_LINES_OPENED", 10)
    folder = write_tarred(records_of(tones / "train.json"), tones, tmp_path / "many", 22)
    before = tars._read_index.cache_info().misses
    assert len(opened(folder / MANIFEST, folder / "audio_{0..21}.tar")) == 22
    assert tars._read_index.cache_info().misses - before == 4


@pytest.mark.slow
def test_training_scoring_and_transcribing(tones, tarred, train, trained):
    loose = train("data.train.shuffle=false", max_steps=2, out="loose")
    run = train("data.train.shuffle=false", max_steps=2, train=tarred / MANIFEST)
    assert_same_weights(run.model, loose.model)
    model, sharded = halfstep.load(trained.folder), tarred / "sharded_manifests/manifest_{0..2}.json"
    assert model.evaluate(sharded) == model.evaluate(tones / "train.json")
    assert [t.text for t in model.transcribe(sharded)] == [
        t.text for t in model.transcribe(tones / "train.json")
    ]
    assert check_manifest(sharded)["seconds"] == check_manifest(tones / "train.json")["seconds"]
