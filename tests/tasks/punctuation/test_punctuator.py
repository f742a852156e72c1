import json
import shutil
import sys
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import halfstep
from halfstep.tasks.asr.timestamps import Word
from halfstep.tasks.punctuation.config import WindowConfig
from halfstep.tasks.punctuation.data import windows_over
from halfstep.tasks.punctuation.metrics import report
from halfstep.tasks.punctuation.model import PunctuationModel
from halfstep.tasks.punctuation.punctuator import Punctuator


def bare(line):
    return [word.replace("İ", "i").casefold().rstrip(",.?") for word in line.split()]


def test_it_restores_punctuation_casing_and_spellings_from_a_folder_alone(learned, tmp_path):
    model = halfstep.load(shutil.copytree(learned.model, tmp_path / "moved"))
    assert model.punctuate(["well she likes an iphone", "", "TOM SAW NASA", "did mary call today"]) == [
        "Well, she likes an iPhone.",
        "",
        "Tom saw NASA.",
        "Did Mary call today?",
    ]
    assert model.punctuate("she saw paris\n") == "She saw Paris.\n"


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_text_of_many_windows(learned, prose, precision):
    text = " ".join((prose / "dev.txt").read_text().split())
    model = halfstep.load(learned.folder, precision=precision, device="cpu")
    [result] = model.punctuate([" ".join(bare(text))])
    assert sum(a == b for a, b in zip(result.split(), text.split(), strict=True)) > 0.97 * len(text.split())


WORDS = ["tom", "i'll", "NASA", "3.14", "café", "well-known", "€", "ßa", "ǆ", "\u200b", "[SEP]", "x" * 200]


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=40).map(" ".join), max_size=4), st.integers(1, 3))
def test_no_word_is_lost_added_or_altered_and_batches_do_not_matter(punctuator, lines, batch_size):
    results = punctuator.punctuate(lines)
    assert list(map(bare, results)) == list(map(bare, lines))
    assert punctuator.punctuate(lines, batch_size=batch_size) == results


def test_existing_punctuation_and_casing_are_not_doubled(punctuator):
    lines = ["well, she likes a DOG!", 'tom saw "paris."', "did she call today ?", "...", "tom saw nasa。"]
    once = punctuator.punctuate(lines)
    assert [line.lower() for line in once] == [line.lower() for line in lines] and "DOG" in once[0]
    assert punctuator.punctuate(once) == once


@given(st.integers(1, 200), st.integers(8, 40), st.integers(0, 2), st.none() | st.integers(1, 50))
def test_windows_judge_every_token(count, tokens, margin, step):
    spans = list(windows_over(5, 5 + count, WindowConfig(tokens=tokens, margin=margin, step=step)))
    predicted = Counter(place for span in spans for place in range(span.first, span.last))
    assert sorted(predicted) == list(range(5, 5 + count)) and (step or max(predicted.values()) == 1)
    assert all(0 < span.stop - span.start <= tokens - 2 for span in spans)


def test_scores_by_hand():
    marks = Counter({("", ""): 9, (",", ","): 3, (",", "."): 1, ("", ","): 2, (".", "."): 4, (".", ""): 1})
    scores = report(marks, Counter(), ["", ",", "."])
    assert (scores["precision"][","], scores["recall"][","]) == (3 / 5, 3 / 4)
    assert scores["f1"] == pytest.approx(
        {",": 6 / 9, ".": 0.8, "?": 0, "punctuation": 14 / 19, "capital": None}
    )
    assert scores["confusion"]["marks"][","] == {"none": 0, ",": 3, ".": 1, "?": 0} and scores["words"] == 20


def test_evaluate_counts_the_errors_that_punctuate_makes(command, learned, tmp_path):
    (tmp_path / "dev.txt").write_text("Well she likes paris.\nWell, Tom likes a dog?\n")
    assert command("prepare", "punctuation", tmp_path / "dev.txt", tmp_path / "out")[0] == 0
    plain, prepared = (
        json.loads(command("evaluate", learned.folder, tmp_path / data, "--json")[1])
        for data in ("dev.txt", "out")
    )
    assert plain == prepared
    assert plain["f1"] == pytest.approx(
        {",": 2 / 3, ".": 2 / 3, "?": 0, "punctuation": 4 / 7, "capital": 6 / 7}
    )
    table = command("evaluate", learned.folder, tmp_path / "dev.txt")[1]
    assert ", 0.500 1.000 0.667 1" in " ".join(table.split()) and "true \\ output" in table


def test_the_command_gives_a_line_for_each_line(command, learned, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_bytes("she saw paris\r\n\r\ndid tom call today".encode("utf-8-sig"))
    expected = (0, "She saw Paris.\n\nDid Tom call today?\n")
    assert command("punctuate", learned.folder, tmp_path / "in.txt")[:2] == expected
    with (tmp_path / "in.txt").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert command("punctuate", learned.folder)[:2] == expected


def test_subtitles_break_at_sentences_and_words_keep_their_times(punctuator):
    spoken = "TOM SAW NASA DID MARY CALL TODAY WELL TOM LIKES AN IPHONE"
    words = [Word(word, 0.5 * place, 0.5 * place + 0.5, 0.9) for place, word in enumerate(spoken.split())]
    result = punctuator.punctuate_transcript(halfstep.Transcript("a.wav", spoken, words))
    assert [word.word for word in result.words] == result.text.split()
    assert [(word.start, word.end) for word in result.words] == [(word.start, word.end) for word in words]
    assert result.srt().split("\n")[2::4] == [
        "Tom saw NASA.",
        "Did Mary call today?",
        "Well, Tom likes an iPhone.",
    ]


def test_words_of_a_script_without_spaces_keep_their_characters(punctuator):
    words = [Word("你好", 0, 1, 1), Word("世界", 1, 2, 1), Word("tom", 2, 3, 1)]
    result = punctuator.punctuate_transcript(halfstep.Transcript("a.wav", "你好世界 tom", words))
    assert "".join(word.word for word in result.words) == result.text.replace(" ", "")
    assert [word.word.lower().strip(",.?")[0] for word in result.words] == ["你", "世", "t"]


def test_transcribe_punctuates_and_each_command_wants_its_kind(command, learned, trained, tones, punctuator):
    clip = [trained.folder, tones / "val0.wav", "--format", "json"]
    plain, full = (
        json.loads(command("transcribe", *clip, *more)[1]) for more in ([], ["--punctuate", learned.folder])
    )
    assert full["pred_text"] == punctuator.punctuate(plain["pred_text"]) != plain["pred_text"]
    assert full["words"] == [plain["words"][0] | {"word": full["pred_text"]}]
    for arguments, message in [
        (["transcribe", learned.folder, tones / "val0.wav"], "is a punctuation model, and a speech model is"),
        (["punctuate", trained.folder], "is a speech model, and a punctuation model is"),
        (["evaluate", learned.folder, tones / "val.json"], "holds JSON lines"),
    ]:
        status, _, errors = command(*arguments)
        assert status == 2 and message in errors


def always_saying(learned, mark, is_capital):
    """The learned model, with heads that give every word these labels."""
    model = PunctuationModel.read(learned.model)
    for head, row in [
        (model.network.mark_head, model.marks.index(mark)),
        (model.network.case_head, model.case_classes.index(is_capital)),
    ]:
        head.out.bias.data[row] = 1e4
    return model


def test_casing_follows_the_existing_punctuation(learned):
    never, always = (Punctuator(always_saying(learned, "", is_capital)) for is_capital in (False, True))
    assert never.punctuate("hello. why? so! then") == "hello. Why? So! Then"
    unsure = 'tools e.g. saws etc. are well... "why?" he'
    assert never.punctuate(unsure) == unsure
    assert always.punctuate('yes, she left, tom said, "she') == 'Yes, she Left, Tom Said, "She'
    assert always.punctuate("see https://a.org/b a@b.org <unk> nasa's") == (
        "See https://a.org/b a@b.org <unk> NASA's"
    )


def test_only_a_model_that_learned_a_script_without_spaces_splits_its_words(learned, train_text, tmp_path):
    model, line = always_saying(learned, ",", False), "こんにちは世界"
    assert Punctuator(model).punctuate([line, f"hi {line}"]) == [f"{line},", f"hi, {line},"]
    assert Punctuator(replace(model, knows_unspaced=True)).punctuate("你好") == "你,好,"
    (tmp_path / "thai.txt").write_text("สวัสดี, ครับ.\n" * 9, encoding="utf-8")
    assert PunctuationModel.read(train_text(train=tmp_path / "thai.txt", max_steps=1).model).knows_unspaced


def test_a_spelling_that_would_alter_a_word_and_input_that_is_no_text(learned, punctuator, tmp_path):
    folder = shutil.copytree(learned.model, tmp_path / "edited")
    (folder / "spellings.json").write_text('{"always": {"esa": "ESA"}}')
    assert "ESA" in halfstep.load(folder).punctuate("tom saw esa")
    (folder / "spellings.json").write_text('{"always": {"esa": "E.S.A."}}')
    with pytest.raises(halfstep.UserError, match=r"spellings\.json.*'esa' must be 'E\.S\.A\.' in lower case"):
        halfstep.load(folder)
    with pytest.raises(halfstep.UserError, match="takes text, not Transcript"):
        punctuator.punctuate([halfstep.Transcript("a.wav", "hi", [])])


@pytest.mark.slow
def test_a_turkish_model_capitalizes_both_letters_i(train_text, tmp_path):
    lines = ["Irmak çok ılık.", "İnce yazı yazdı.", "Işık yandı, ırmak aktı."]
    (text := tmp_path / "tr.txt").write_text("\n".join(lines * 20))
    model = halfstep.load(train_text(train=text, val=text, max_steps=40).folder, device="cpu")
    assert model.punctuate(["ırmak çok ılık", "ince yazı yazdı", "IŞIK YANDI IRMAK AKTI"]) == lines
    assert model.punctuate("içki yazı yazdı").startswith("İçki")
    assert model.evaluate(text)["f1"]["capital"] == 1
