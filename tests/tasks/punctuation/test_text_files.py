import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfstep import UserError
from halfstep.tasks.punctuation.casing import learn_spellings
from halfstep.tasks.punctuation.marks import split_line
from halfstep.tasks.punctuation.passages import hold_out_end, read_text, unwrapped
from halfstep.tasks.punctuation.prepare import prepare_punctuation


def read(path, marks=""):
    return read_text([str(path)], "train", marks)


def written(passage, space=" "):
    return space.join(word + mark for word, mark in zip(passage.words, passage.marks, strict=True))


def test_prepared_files_are_nemos(tmp_path):
    (tmp_path / "train.txt").write_text("When is Tom's flight to New York?\n\nWell, it's 3.5 km.\n")
    text, labels = prepare_punctuation(tmp_path / "train.txt", tmp_path / "out")
    assert (text.name, labels.name) == ("text_train.txt", "labels_train.txt")
    assert text.read_text() == "when is tom's flight to new york\nwell it's 3.5 km\n"
    assert labels.read_text() == "OU OO OU OO OO OU ?U\n,U OO OO .O\n"


@pytest.mark.parametrize(
    ("line", "marks", "space"),
    [
        ("NASA's iPhone, McDonald said, costs 5% more. Doesn't it?", None, " "),
        ("Stop! Who goes there; a friend?", "!;?", " "),
        ("سلام، حال شما چطور است؟ من می\u200cروم.", None, " "),
        ("यह घर है। क्या वह है?", None, " "),
        ("你好，世界。你用iPhone吗？", None, ""),
        ("Τι κάνεις; Καλά, ΟΔΟΣ.", ",.;", " "),
        ("İstanbul güzel, değil mi? Straße.", None, " "),
    ],
)
def test_preparing_and_applying_the_labels_gives_the_text_back(tmp_path, line, marks, space):
    (tmp_path / "a.txt").write_text(line, encoding="utf-8")
    text, _ = prepare_punctuation(tmp_path / "a.txt", tmp_path / "out", marks)
    assert not set(text.read_text("utf-8")) & set(",.?!;،؟।，。？NİΟ")
    assert [written(passage, space) for passage in read(text).passages] == [line]


def test_what_is_no_label_is_reported(tmp_path, said):
    (tmp_path / "a.txt").write_text('"Stop!" he said (twice) , and left.\n* * *\n---\n')
    text, _ = prepare_punctuation(tmp_path, tmp_path)
    assert written(read(text).passages[0]) == "Stop. he said twice, and left."
    assert "! as . (1×)" in said.text and '2 "; 1 (; 1 )' in said.text and "1 line without" in said.text
    assert prepare_punctuation(tmp_path, tmp_path)[0::2] == [text]  # its own files are no source


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("OU .O\nOU\n", "line 2: 1 label for 2 words"),
        ("OU .O\nOU .0\n", r"line 2: '\.0', for 'there', is no label \(it has a zero"),
        ("0U .O\nOU .O\n", "line 1: '0U'"),
        ("OU .O\n", r"line 2: .*text_a.txt goes on"),
        ("OU .O\nOU .O\n.U\n", r"line 3: .*labels_a.txt goes on"),
    ],
)
def test_a_wrong_label_file_names_file_line_and_label(tmp_path, labels, message):
    (tmp_path / "text_a.txt").write_text("hello you\nhi there\n")
    (tmp_path / "labels_a.txt").write_text(labels)
    with pytest.raises(UserError, match=f"(?s)labels_a.txt does not fit.*{message}"):
        read(tmp_path / "text_a.txt")


def test_a_word_table_runs_on_and_has_no_case(tmp_path):
    rows = "well\tCOMMA\nwe\tO\n're\tO\nhere\tO\n\tPERIOD\n" + "so\tO\n" * 600 + "Ã\tQUESTION\n"
    (tmp_path / "dev").write_text(rows, encoding="utf-8")
    [passage] = read(tmp_path / "dev").passages
    assert written(passage).startswith("well, we 're here. so") and not passage.has_case
    [kept], [held] = hold_out_end([passage], 0.1)
    assert kept.words + held.words == passage.words and len(held.words) == 60
    (tmp_path / "dev").write_text(rows.replace("we\tO", "we\t0"), encoding="utf-8")
    with pytest.raises(UserError, match="line 2: '0' is no label"):
        read(tmp_path / "dev")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, end):
    (tmp_path / "a.txt").write_bytes(f"Café,\tnow. {end}{end}Why?".encode(encoding))
    assert [(written(each), each.line) for each in read(tmp_path / "a.txt").passages] == [
        ("Café, now.", 1),
        ("Why?", 3),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no words"),
        (b"no marks here\n", "no punctuation marks.*labels_a.txt"),
        (b"Fine.\nCaf\xe9.\n", "line 2: this is not UTF-8"),
        (b'{"text": "Hi."}\n', "JSON lines"),
    ],
)
def test_unusable_text(tmp_path, content, message):
    (tmp_path / "text_a.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "text_a.txt")


@pytest.mark.slow
@given(st.text("ab1 .,?\"'(-—你好。「」،\u200f\t", max_size=14) | st.text())
def test_the_segments_of_a_line_give_it_back(line):
    if pieces := split_line(line):
        assert "".join(map("".join, pieces)) == " ".join(line.split())
        assert all(piece.word for piece in pieces)


def test_a_spelling_depends_on_the_label_only_where_the_text_has_both():
    lines = ["It helps us .", "It is IT work in the US .", "iPhone or iPhone .", "NASA"]
    spellings = learn_spellings((line.split(), [""] * len(line.split())) for line in lines)
    assert [spellings.spell(word, False, False) for word in ("us", "iphone", "nasa")] == [
        "us",
        "iPhone",
        "NASA",
    ]
    assert [spellings.spell("it", True, is_opening) for is_opening in (True, False)] == ["It", "IT"]
    assert spellings.spell("us", True, False) == "US"


def test_a_spelling_survives_its_variants():
    spellings = learn_spellings([(["iPhone", "iPhone", "IPhone", "eBay", "eBay", "ebay"], [""] * 6)])
    assert [spellings.spell(word, False, False) for word in ("iphone", "ebay")] == ["iPhone", "eBay"]


@pytest.mark.parametrize("row", ["{1}\t{0}", "{0}\t{1}\t0.5", "{0}|{1}", "{0},{1},0.5"])
def test_a_table_of_another_shape_is_not_taken_for_text(tmp_path, row):
    rows = [("well", "COMMA"), ("mr.", "O"), ("smith", "PERIOD")]
    (tmp_path / "a.tsv").write_text("\n".join(row.format(*each) for each in rows))
    with pytest.raises(UserError, match=r"(?s)needs a word, a tab and one of.*line 1"):
        read(tmp_path / "a.tsv")


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("O gato dorme.\nO sol nasce, enfim.\n", ["O gato dorme.", "O sol nasce, enfim."]),
        ("well\tCOMMA\r\r\nwe\tO\r\r\nagree\tPERIOD\r\r\n", ["well, we agree."]),
        ("Really?! Yes. — No.\n", ["Really? Yes. No."]),
    ],
)
def test_text_that_could_be_misread(tmp_path, content, lines):
    (tmp_path / "a.txt").write_bytes(content.encode())
    assert list(map(written, read(tmp_path / "a.txt").passages)) == lines


@pytest.mark.parametrize("text", ["we saw tom", "WE SAW TOM", "We Saw Tom"])
def test_the_labels_of_a_pair_decide_the_case(tmp_path, text):
    (tmp_path / "dev.text").write_text(text)
    (tmp_path / "dev.labels").write_text("OU OO .U")
    assert written(read(tmp_path / "dev.labels").passages[0]) == "We saw Tom."


def test_upper_case_text_teaches_no_casing(tmp_path):
    (tmp_path / "a.txt").write_text("WELL, WE SAW TOM.\nYES.\n")
    assert not any(passage.has_case for passage in read(tmp_path / "a.txt").passages)


def test_lines_wrapped_at_a_fixed_width_are_joined(tmp_path):
    (tmp_path / "a.txt").write_text("A Title\n\nWe went to\nParis, where it\nrained.\nIt was\ncold.\n")
    passages = read(tmp_path / "a.txt").passages
    assert list(map(written, unwrapped(passages))) == [
        "A Title",
        "We went to Paris, where it rained.",
        "It was cold.",
    ]
    (tmp_path / "a.txt").write_text("Rain in Paris\nTom, Mary agree\nWhy?\n")
    passages = read(tmp_path / "a.txt").passages
    assert unwrapped(passages) == passages


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("name", ["a.tsv", "gold-labels.tsv", "labels_a.txt", "text_a.txt"])
def test_a_word_table_is_read_with_quoted_cells_and_under_any_name(tmp_path, quoting, separator, name):
    with (tmp_path / name).open("w", newline="") as file:
        rows = [("so", "COMMA"), ('12"', "O"), ("pipes", "O"), ("", "PERIOD")]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    for source in [tmp_path / name, tmp_path][: 1 + name.endswith(".txt")]:
        text, labels = prepare_punctuation(source, tmp_path / ".out")
        assert (text.read_text(), labels.read_text()) == ('so 12" pipes\n', ",O OO .O\n")


def test_turkish_text_is_prepared_with_its_own_casing(tmp_path):
    (tmp_path / "a.txt").write_text(line := "Irmak ılık, İzmir sıcak. IMKB açıldı.")
    text, _ = prepare_punctuation(tmp_path / "a.txt", tmp_path / "out")
    assert text.read_text() == "ırmak ılık izmir sıcak ımkb açıldı\n"
    assert (tmp_path / "out/spellings_a.txt").read_text().splitlines()[1:] == ["1\t5\tIMKB"]
    assert written(read(text).passages[0]) == line
