"""Checkpoints laid out as Lightning's are, and the other things that can stand for a NeMo model."""

import shutil
import tarfile

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import halfstep
from halfstep.data.text.config import VocabularyConfig
from halfstep.data.text.vocabulary import build_vocabulary


class AttributeDict(dict):
    """Mimics a class of Lightning."""


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, self.path)


@pytest.fixture(scope="module")
def nemo(tones, tmp_path_factory):
    """A .nemo file with a tokenizer, and its files in the folder `unpacked` beside it."""
    folder = tmp_path_factory.mktemp("nemo")
    pieces = ["vocabulary.kind=sentencepiece", "vocabulary.size=8"]
    run = halfstep.train(
        tones / "tiny.yaml", pieces, train=tones / "train.json", out=folder / "run", max_steps=1
    )
    (folder / "unpacked").mkdir()
    with tarfile.open(halfstep.export(run.model, folder / "model.nemo")) as tar:
        for member in tar:
            (folder / "unpacked" / member.name).write_bytes(tar.extractfile(member).read())
    return folder / "model.nemo"


@pytest.fixture
def parts(nemo):
    unpacked = nemo.parent / "unpacked"
    config = yaml.safe_load((unpacked / "model_config.yaml").read_bytes())
    config["tokenizer"]["dir"] = "/elsewhere/tokenizer"
    return config, torch.load(unpacked / "model_weights.ckpt", weights_only=True)


@pytest.fixture
def checkpoint(parts, tmp_path):
    def write(wrap=lambda config: {"cfg": OmegaConf.create(config)}, **more):
        content = {"epoch": 3, "state_dict": parts[1], "hyper_parameters": wrap(parts[0]), **more}
        torch.save(content, tmp_path / "last.ckpt")
        return tmp_path / "last.ckpt"

    return write


@pytest.fixture
def assert_is_the_model(nemo, tones):
    def check(model):
        expected = halfstep.load(nemo)
        assert model.vocabulary.symbols == expected.vocabulary.symbols
        assert torch.equal(model.log_probs(tones / "val0.wav"), expected.log_probs(tones / "val0.wav"))

    return check


@pytest.mark.parametrize(
    "wrap",
    [
        lambda config: {"cfg": OmegaConf.create(config)},
        lambda config: OmegaConf.create({"cfg": config}),
        lambda config: AttributeDict(cfg=config),
        OmegaConf.create,
    ],
)
def test_a_checkpoint_gives_its_model_and_runs_no_code(checkpoint, nemo, tmp_path, assert_is_the_model, wrap):
    path = checkpoint(wrap, callbacks={"best": np.float64(1), "other": MakesFile(tmp_path / "made")})
    assert_is_the_model(halfstep.load(path, tokenizer=nemo))
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
def test_a_missing_tokenizer_is_named_and_can_be_supplied(checkpoint, nemo, tmp_path, assert_is_the_model):
    path, unpacked = checkpoint(), nemo.parent / "unpacked"
    with pytest.raises(halfstep.UserError, match=r"last.ckpt.* 8 pieces.* /elsewhere/tokenizer.*--tokenizer"):
        halfstep.load(path)
    for tokenizer in (unpacked, unpacked / "tokenizer.model"):
        assert_is_the_model(halfstep.load(path, tokenizer=tokenizer))
    assert_is_the_model(halfstep.load(halfstep.export(path, tmp_path / "whole.nemo", tokenizer=unpacked)))

    build_vocabulary(VocabularyConfig(kind="sentencepiece", size=8), ["xyz zy yx", "uvw"]).save(tmp_path)
    with pytest.raises(halfstep.UserError, match="is not the tokenizer of"):
        halfstep.load(path, tokenizer=tmp_path)
    with pytest.raises(halfstep.UserError, match="lacks its SentencePiece tokenizer"):
        halfstep.load(path)
    shutil.copy(unpacked / "tokenizer.model", tmp_path)
    assert_is_the_model(halfstep.load(path))
    with pytest.raises(halfstep.UserError, match="has its vocabulary"):
        halfstep.load(nemo, tokenizer=tmp_path)


def test_a_run_with_a_vocabulary_of_its_own_needs_no_old_tokenizer(checkpoint, train, said):
    train("vocabulary.labels=[a,b,c,d]", init=checkpoint(), max_steps=1)
    assert "3 of them and blank keep their weights" in said.text


def test_a_vocabulary_that_is_learned_keeps_the_kind_of_a_missing_tokenizer(checkpoint, train):
    run = train("vocabulary.size=8", init=checkpoint(), new_vocabulary=True, max_steps=1)
    assert (run.model / "tokenizer.model").is_file()


def test_invalid_checkpoints(checkpoint):
    path = checkpoint(lambda config: None)
    with pytest.raises(halfstep.UserError, match=r"last.ckpt holds weights, but not the config"):
        halfstep.load(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(halfstep.UserError, match=r"last.ckpt is damaged"):
        halfstep.load(path)


def test_a_folder_with_one_archive_or_its_files(nemo, tmp_path, assert_is_the_model):
    shutil.copy(nemo, tmp_path / "a.nemo")
    (tmp_path / "config.json").write_text('{"model_type": "parakeet_ctc"}')
    assert_is_the_model(halfstep.load(tmp_path))
    assert_is_the_model(halfstep.load(nemo.parent / "unpacked"))
    shutil.copy(nemo, tmp_path / "b.nemo")
    with pytest.raises(halfstep.UserError, match="holds 2 models"):
        halfstep.load(tmp_path)


def test_half_precision_and_a_stored_table_of_positions(parts, checkpoint, nemo):
    state = parts[1]
    state |= {name: weight.half() for name, weight in state.items()} | {
        "encoder.pos_enc.pe": torch.ones(1, 9, 4)
    }
    head = halfstep.load(checkpoint(), tokenizer=nemo).network.head
    assert head.bias.dtype == torch.float32 and head.bias.equal(
        state["decoder.decoder_layers.0.bias"].float()
    )


@pytest.mark.parametrize(
    ("kind", "pieces"),
    [
        ("wpe", ["[UNK]", "a", "b", "ab", "##a", "##b", "c", "##c"]),
        ("agg", ["<unk>", "▁a", "▁b", "▁ab", "a", "b", "▁c", "<unk>"]),
    ],
)
def test_the_pieces_of_other_tokenizers_become_labels(parts, checkpoint, kind, pieces):
    parts[0]["tokenizer"]["type"], parts[0]["decoder"]["vocabulary"] = kind, pieces
    vocabulary = halfstep.load(checkpoint()).vocabulary
    assert vocabulary.decode([3, 4, 6, 2, 5]) == "aba c bb"
    assert vocabulary.encode("aba c bb") == [3, 4, 6, 2, 5]


def test_a_hybrid_whose_transducer_cannot_run_keeps_its_ctc_head(
    parts, checkpoint, nemo, said, assert_is_the_model
):
    config, state = parts
    config |= {
        "aux_ctc": {"decoder": config["decoder"]},
        "decoder": {"_target_": "RNNTDecoder"},
        "joint": {"a": 1},
    }
    state |= {f"ctc_{name}": state.pop(name) for name in list(state) if name.startswith("decoder.")}
    state |= {"decoder.prediction.embed.weight": torch.ones(9, 2), "joint.pred.bias": torch.ones(2)}
    config["target"] = "nemo.collections.asr.models.EncDecHybridRNNTCTCBPEModel"
    assert_is_the_model(halfstep.load(checkpoint(), tokenizer=nemo))
    assert "only this hybrid model's CTC head is used" in said.text
    config["target"] = "nemo.collections.asr.models.EncDecRNNTBPEModel"
    with pytest.raises(halfstep.UserError, match=r"joint\.enc\.weight is missing"):
        halfstep.load(checkpoint(), tokenizer=nemo)
