import io
import json
import re
import string
import tarfile

import pytest
import torch

import halfstep
from halfstep.data.text.word_pieces import WordPieces
from halfstep.formats.configs import load_config
from halfstep.formats.folder import fill
from halfstep.formats.hf import folder as hf_folder
from halfstep.formats.hf.tokenizers import read_word_pieces
from halfstep.kernels.layout import PackedLayout
from halfstep.models.bert import hf as hf_bert
from halfstep.models.bert.model import Bert
from halfstep.tasks.punctuation.prepare import prepare_punctuation

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 70}
TOKENS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "tom",
    *(a + b for a in ("", "##") for b in string.ascii_lowercase),
]


def saved_encoder(folder, kind="bert"):
    transformers = pytest.importorskip("transformers")
    own = {"hidden_dim": 48} if kind == "distilbert" else {"intermediate_size": 48}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, max_position_embeddings=40)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(TOKENS))
    return model.base_model


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_hidden_states_are_transformers(tmp_path, kind):
    theirs, settings = saved_encoder(tmp_path, kind), hf_folder.read_json(tmp_path / "config.json")
    ours = Bert(hf_bert.encoder_config(settings, "")).eval()
    fill(ours, hf_bert.encoder_weights(hf_folder.read_weights(tmp_path), settings), tmp_path)
    inputs = [torch.randint(2, 70, (length,)) for length in (38, 1, 30)]
    expected = torch.cat([theirs(each[None]).last_hidden_state[0] for each in inputs])
    actual = ours(torch.cat(inputs), PackedLayout([38, 1, 30]), torch.float32)
    assert (actual - expected).abs().max() < 1e-4


def test_tokenizers_saved_the_old_way(tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(TOKENS))
    tokens, bounds = read_word_pieces(tmp_path).encode(["tóms", "\u200b", "tom"])
    assert [TOKENS[token] for token in tokens] == ["tom", "##s", "[UNK]", "tom"]
    assert bounds.tolist() == [0, 2, 3, 4]
    learned, words = WordPieces.learn(["tomato", "potato"] * 5, 270), ["tomato", "pötato"]
    learned.tokenizer.library.model.save(str(tmp_path))
    assert (
        read_word_pieces(tmp_path / "vocab.json").encode(words)[0].tolist()
        == learned.encode(words)[0].tolist()
    )


@pytest.mark.slow
def test_nvidias_config_trains_on_prepared_files(shared, prose, tmp_path, said):
    saved_encoder(tmp_path / "bert")
    prepare_punctuation(prose, tmp_path / "data")
    config = shared / "nemo/configs/nvidia/punctuation_capitalization.yaml"
    plain = load_config(config)
    assert plain.config.init == "google-bert/bert-base-uncased" and plain.config.optimizer.lr == 1e-4
    assert (plain.config.data.train.batch_tokens, plain.config.windows.tokens) == (15000, 512)
    assert "not a known setting" not in said.text
    overrides = [
        f"model.train_ds.ds_item={tmp_path / 'data'}",
        f"model.test_ds.ds_item=[{tmp_path / 'data'}]",
        f"model.language_model.pretrained_model_name={tmp_path / 'bert'}",
        "model.punct_head.num_fc_layers=2",
        "+exp_manager.checkpoint_callback_params={monitor: val_punct_f1, mode: max}",
    ]
    run = halfstep.train(config, overrides, out=tmp_path / "run", device="cpu", profile_step=0)
    log = (run.folder / "metrics.jsonl").read_text()
    assert run.steps == 3 and "val_f1" in log and "test_f1" in log
    assert "NASA" in halfstep.load(run.folder).punctuate("tom saw nasa")
    with pytest.raises(halfstep.UserError, match="only an encoder"):
        halfstep.load(tmp_path / "bert")
    with pytest.raises(halfstep.UserError, match=r"use_tarred_dataset.*does not support tarred"):
        load_config(config, ["model.train_ds.use_tarred_dataset=true"])


def test_an_encoder_config_starts_from_scratch(shared, tmp_path):
    (tmp_path / "small.json").write_text(json.dumps(SIZES))
    (tmp_path / "vocab.txt").write_text("\n".join(TOKENS))
    overrides = [
        f"model.language_model.config_file={tmp_path / 'small.json'}",
        f"model.tokenizer.vocab_file={tmp_path / 'vocab.txt'}",
    ]
    config = shared / "nemo/configs/nvidia/punctuation_capitalization.yaml"
    found = halfstep.check(config, overrides, device="cpu")
    assert not found.problems and found.task == "punctuation" and found.parameters < 500_000


def test_nemos_model_gives_nemos_output_and_can_be_fine_tuned(shared, train_text):
    folder = shared / "nemo/models/punctuation_old"
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    inputs, expected = ([case[key] for case in cases] for key in ("input", "output"))
    assert halfstep.load(folder / "model.nemo").punctuate(inputs) == expected
    run = train_text("optimizer.lr=0", init=folder / "model.nemo", max_steps=1)
    assert halfstep.load(run.folder).punctuate(inputs[0]).lower() == expected[0].lower()


def test_characters_of_a_script_without_spaces_get_no_space_token():
    pieces = WordPieces.learn(["tom"], 259)
    assert pieces.encode(["你", "é"])[1].tolist() == [0, 3, 6]  # bytes, and a space before the second


def test_overrides_of_nemos_users(shared, prose, tmp_path):
    prepare_punctuation(prose, tmp_path)

    def load(*overrides, item=tmp_path):
        config = shared / "nemo/configs/nvidia/punctuation_capitalization.yaml"
        return load_config(config, [f"model.train_ds.ds_item={item}", *overrides]).config

    ids = "model.common_dataset_parameters.punct_label_ids="
    config = load(ids + "{O: 0, '?': 2, ',': 1}", "+do_testing=true", "+model.punct_head.log_softmax=false")
    assert config.labels.marks == ",?" and config.data.test.files == [str(tmp_path / "text_dev.txt")]
    for weighting in ("+model.use_weighted_loss=true", "+model.dataset.class_balancing=weighted_loss"):
        assert load(weighting).labels.weights == "balanced"
    for config in (load(item=prose / "train.txt"), load("model.train_ds.labels_file=null")):
        assert len(config.data.train.files) == 1 and not config.data.train.label_files
    for override, message in [
        (ids + "{'0': 0, ',': 1}", "punct_label_ids: '0' is no label .it is a zero"),
        ("model.tokenizer.tokenizer_name=sentencepiece", "tokenizer_name: .* not support sentencepiece"),
        ("model.language_model.pretrained_model_name=megatron-bert-345m-uncased", "Megatron's BERT"),
    ]:
        with pytest.raises(halfstep.UserError, match=message):
            load(override)


@pytest.mark.parametrize("name", ["tokenizer.vocab_file", "tokens.txt"])
def test_a_nemo_file_uses_its_own_vocabulary_by_any_name(shared, tmp_path, said, name):
    folder = shared / "nemo/models/punctuation_old"
    with tarfile.open(folder / "model.nemo") as old, tarfile.open(tmp_path / "a.nemo", "w") as new:
        for member in filter(tarfile.TarInfo.isfile, old):
            content = old.extractfile(member).read()
            if member.name.endswith(".yaml"):
                content = re.sub(rb"\w+_vocab\.txt", name.encode(), content)
            member.name, member.size = re.sub(r"\w+_vocab\.txt", name, member.name), len(content)
            member.pax_headers = {}
            new.addfile(member, io.BytesIO(content))
    case = json.loads((folder / "expected.json").read_text())["cases"][0]
    assert halfstep.load(tmp_path / "a.nemo").punctuate(case["input"]) == case["output"]
    assert "lacks" not in said.text
