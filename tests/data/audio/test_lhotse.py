import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_weights

from halfstep.data.audio.config import SpeechSplit
from halfstep.data.audio.corpus import load_clip
from halfstep.data.audio.manifest import read_manifests
from halfstep.data.audio.sources import iter_utterances
from halfstep.errors import UserError

RECORDED = Path(__file__).parents[2] / "fixtures" / "lhotse"
CUT = json.loads(gzip.decompress((RECORDED / "cuts.jsonl.gz").read_bytes()).splitlines()[0])


@pytest.mark.parametrize("name", ["cuts.jsonl.gz", "shar", "shar/cuts.{000000..000001}.jsonl.gz"])
def test_cuts_have_the_audio_that_lhotse_loads(name):
    utterances = read_manifests([RECORDED / name], need_text=True)
    assert [each.text for each in utterances] == ["première second part", "première", "second part"]
    assert utterances[0].fields["speaker"] == "ann"
    for utterance, expected in zip(utterances, np.load(RECORDED / "audio.npz").values(), strict=True):
        assert np.array_equal(load_clip(utterance, SpeechSplit(), 16000).samples, expected)
    assert list(iter_utterances([str(RECORDED / name)])) == utterances


def test_cuts_that_are_not_a_segment_of_a_file_are_named():
    with pytest.raises(UserError, match=r"(?s)line 1: .*perturbed.*line 2: .*mixed.*line 3: .*channels"):
        read_manifests([RECORDED / "unsupported.jsonl"], need_text=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (CUT["recording"], "not a cut"),
        (CUT["supervisions"][0], "not a cut"),
        (CUT | {"supervisions": []}, 'no "text"'),
        (CUT | {"supervisions": [{"text": 5}]}, '"text" must be a string'),
        (CUT | {"start": "soon"}, "must be a number of seconds"),
        (CUT | {"recording": {"sources": [{"type": "command", "channels": [0]}]}}, "not a local file"),
    ],
)
def test_other_lines_are_explained(record, message, tmp_path):
    (tmp_path / "cuts.jsonl").write_text(json.dumps(record))
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        read_manifests([tmp_path / "cuts.jsonl"], need_text=True)


@pytest.mark.slow
def test_a_run_mixes_a_manifest_and_a_cut_set_by_weight_and_resumes_exactly(train, tones, tmp_path, said):
    with gzip.open(tmp_path / "cuts.jsonl.gz", "wt") as file:
        for each in read_manifests([tones / "val.json"], need_text=True):
            recording = {"sources": [{"type": "file", "channels": [0], "source": each.path}]}
            print(json.dumps({"recording": recording, "supervisions": [{"text": each.text}]}), file=file)
    weights, flags = "data.train.weights=[1,3]", {"train": [tones / "train.json", file.name], "max_steps": 3}
    train(weights, "trainer.max_time=0.001", **flags)
    assert_same_weights(train(weights, **flags).model, train(weights, **flags, out="whole").model)
    assert "cuts.jsonl.gz: 75.9%, or 3.14 times its 7 clips" in said.text
    with pytest.raises(UserError, match=r"no clip of .*cuts\.jsonl\.gz is left"):
        train(weights, "data.train.max_clips=9", **flags, out="empty")
