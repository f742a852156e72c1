import json
import subprocess
import sys

import huggingface_hub
import pytest
import soundfile
import torch
from wav2vec2_oracle import BASE, LARGE, save_tiny, their_log_probs

import halfstep
from halfstep.kernels import backend
from halfstep.tasks.asr.folder import save_recognizer

REAL = "facebook/wav2vec2-base-960h"


@pytest.fixture
def clip(tones):
    return tones / "train0.wav"


def assert_same_as(model, theirs, processor, clip):
    expected = their_log_probs(theirs, processor, soundfile.read(clip, dtype="float32")[0])
    assert (model.log_probs(clip) - expected).abs().max() < 1e-4
    assert model.transcribe(clip)[0].text.split() == processor.decode(expected.argmax(1)).split()


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("settings", [BASE, LARGE | dict(normalize=False, lower=True, shard="10KB")])
def test_a_folder_gives_the_log_probs_and_text_of_transformers(tmp_path, clip, settings):
    theirs, processor = save_tiny(tmp_path / "theirs", **settings)
    model = halfstep.load(tmp_path / "theirs")
    assert_same_as(model, theirs, processor, clip)
    save_recognizer(tmp_path, model.network, model.vocabulary)
    for each in (model, halfstep.load(tmp_path)):
        ids = torch.randint(8, (400,), generator=torch.Generator().manual_seed(0)).unique_consecutive()
        ours = [each.vocabulary.shown_order[number] for number in ids if number != each.vocabulary.blank]
        assert each.vocabulary.decode(ours).split() == processor.decode(ids).split()
    assert_same_as(halfstep.load(tmp_path), theirs, processor, clip)


def test_files_of_older_releases(tmp_path, clip):
    theirs, processor = save_tiny(tmp_path, normalize=False)
    old = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): weight
        for name, weight in theirs.state_dict().items()
        if "masked_spec" not in name
    }
    torch.save(old, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    for name in ("model.safetensors", "processor_config.json", "tokenizer_config.json"):
        (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / "preprocessor_config.json").write_text('{"do_normalize": false}', encoding="utf-8-sig")
    (tmp_path / "vocab.json").write_text((tmp_path / "vocab.json").read_text().replace("<pad>", "[PAD]"))
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": {"content": "[PAD]"}}')
    assert_same_as(halfstep.load(tmp_path / "pytorch_model.bin"), theirs, processor, clip)


def test_a_trainers_checkpoint_takes_its_tokenizer_from_elsewhere(tmp_path, clip):
    theirs, processor = save_tiny(tmp_path)
    theirs.save_pretrained(tmp_path / "checkpoint-5")
    with pytest.raises(halfstep.UserError, match=r"vocab.json is missing.*--tokenizer"):
        halfstep.load(tmp_path / "checkpoint-5")
    assert_same_as(halfstep.load(tmp_path / "checkpoint-5", tokenizer=tmp_path), theirs, processor, clip)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"add_adapter": True}, "add_adapter.*does not support True"),
        ({"adapter_attn_dim": 16}, "adapter_attn_dim"),
        ({"model_type": "hubert"}, "of type hubert"),
        ({"hidden_act": "gelu_new"}, "hidden_act.*gelu_new"),
        ({"architectures": ["Wav2Vec2ForXVector"]}, "Wav2Vec2ForXVector does not recognize speech"),
        ({"conv_stride": [5]}, "lists of one length"),
        ({"num_hidden_layers": 1}, "has no place in the model"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, settings, message):
    save_tiny(tmp_path)
    change(tmp_path / "config.json", **settings)
    with pytest.raises(halfstep.UserError, match=message):
        halfstep.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "vocab.json", "config.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(tmp_path, name):
    save_tiny(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:40])
    with pytest.raises(halfstep.UserError, match=name):
        halfstep.load(tmp_path)


@pytest.mark.parametrize("kind", ["Wav2Vec2Model", "Wav2Vec2ForPreTraining"])
def test_a_model_without_a_head_cannot_transcribe(tmp_path, kind):
    save_tiny(tmp_path, kind)
    with pytest.raises(halfstep.UserError, match=r"no CTC head.*--init"):
        halfstep.load(tmp_path)


def test_it_is_not_exported_for_nemo(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(halfstep.UserError, match=r"wav2vec 2\.0"):
        halfstep.export(tmp_path, tmp_path / "model.nemo")


def test_int8_falls_back_to_fp32_where_it_would_be_slow(tmp_path, clip, said):
    theirs, processor = save_tiny(tmp_path)
    with backend.forced(backend.REFERENCE):
        assert_same_as(halfstep.load(tmp_path, precision="int8"), theirs, processor, clip)
    assert "so fp32 is used" in said.text


@pytest.mark.slow
def test_the_real_model_transcribes_without_transformers(shared):
    try:
        huggingface_hub.snapshot_download(REAL, allow_patterns=["*.json", "model.safetensors"])
    except Exception:
        pytest.skip(f"needs {REAL} from Hugging Face")
    clip = shared / "data/librispeech/test-clean/1089/134686/1089-134686-0000.flac"
    code = (
        "import os, sys; os.environ['HF_HUB_OFFLINE'] = '1'; sys.modules['transformers'] = None;"
        "import halfstep;"
        "print(halfstep.load(sys.argv[1], precision='int8', device='cpu').transcribe(sys.argv[2])[0].text)"
    )
    text = subprocess.run(
        [sys.executable, "-c", code, REAL, clip], capture_output=True, text=True, check=True
    ).stdout
    assert text.startswith("HE HOPED THERE WOULD BE STEW FOR DINNER TURNIPS AND CARROTS")
