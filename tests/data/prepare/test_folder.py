import csv
import io
import json
import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from halfstep.data.audio.manifest import read_manifests
from halfstep.data.prepare.folder import prepare_folder
from halfstep.errors import UserError


def wav(seconds):
    soundfile.write(file := io.BytesIO(), np.zeros(round(8000 * seconds)), 8000, format="WAV")
    return file.getvalue()


@pytest.fixture
def source(tmp_path):
    """Writes files by name: a number stands for a recording of that many seconds."""

    def write(files):
        for name, content in files.items():
            (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            content = content.encode() if isinstance(content, str) else content
            path.write_bytes(content if isinstance(content, bytes) else wav(content))
        return tmp_path / "source"

    return write


@pytest.fixture
def prepared(tmp_path):
    def prepare(source, keys=("duration", "text"), **options):
        manifests = prepare_folder(source, tmp_path / "dest", **options)
        lines = {name: read_manifests([path], need_text=True) for name, path in manifests.items()}
        assert all(soundfile.info(line.path) for split in lines.values() for line in split)
        rows = {name: [tuple(map(line.fields.get, keys)) for line in lines[name]] for name in lines}
        return rows["train"] if list(rows) == ["train"] else rows

    return prepare


def test_transcripts_beside_their_recordings(source, prepared, said):
    folder = source({
        "1.wav": 0.1, "1.txt": "one\r\n", "._1.wav": b"\0\5", "._1.txt": b"\0\5", "README.txt": "About",
        "2.WAV": 0.2, "2.TXT": "two\nlines".encode("utf-16"),
        "3.wav": 0.3, "3.wav.txt": "trois é".encode("utf-8-sig"),
        "4.v1.wav": 0.4, "4.v1.lab": unicodedata.normalize("NFD", "ã"),
        unicodedata.normalize("NFD", "5é.wav"): 0.5, "5é.txt": "five",
        "a/b/X.wav": 0.6, "a/b/x.txt": "six",
        "wav/ann/7.wav": 0.7, "txt/ann/7.txt": "seven", "wav/bob/7.wav": 0.8, "txt/bob/7.txt": "eight",
    })  # fmt: skip
    texts = ["one", "two lines", "trois é", "ã", "five", "six", "seven", "eight"]
    assert prepared(folder) == [(number / 10, text) for number, text in enumerate(texts, 1)]
    assert "warning" not in said.text


def test_all_that_is_left_out_is_counted_and_named(source, prepared, said, tmp_path):
    mute = {f"mute{number}.wav": 0.1 for number in range(6)}
    folder = source({
        **mute, "a.wav": 0.1, "a.txt": "yes", "lost.txt": "a cat",
        "other/mute0.txt": "no", "other/z.wav": 0.1,
        "blank.wav": 0.1, "blank.txt": " \n", "cut.wav": wav(1)[:4000], "cut.txt": "cut",
    })  # fmt: skip
    assert prepared(folder) == [(0.1, "yes")]
    for part in ("7 without a transcript", "2 with text but no", "lost.txt", "blank.txt", "cut.wav"):
        assert part in said.text
    assert all(name in (tmp_path / "dest/left_out.log").read_text() for name in mute)


CLIPS = {"wavs/001.wav": 0.1, "wavs/002.wav": 0.2, "wavs/003.wav": 0.3}
TEXTS = ['"Olá", he said', "não; sei", "start"]
EXPECTED = list(zip([0.1, 0.2, 0.3], TEXTS, strict=True))


def table(header=("path", "text"), name="wavs/00{}.wav", texts=TEXTS, **dialect):
    rows = [(name.format(number), text) for number, text in enumerate(texts, 1)]
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *rows] if header else rows)
    return file.getvalue()


def typed(pattern):
    return "\n".join(pattern.format(number, text) for number, text in enumerate(TEXTS, 1))


TABLES = {
    "excel": table(),
    "semicolons": table(delimiter=";", quoting=csv.QUOTE_ALL),
    "sep": "sep=;\r\n" + table(delimiter=";"),
    "bom": table().encode("utf-8-sig"),
    "unicode text": table(delimiter="\t").encode("utf-16"),
    "no bom": table().encode("utf-16-be"),
    "code page": table().encode("cp1252"),
    "old mac": table(lineterminator="\r"),
    "no header": table(header=None),
    "other names": table(header=(" File Name", "Sentence ")),
    "unknown names": table(header=("Datei", "Satz")),
    "title": "My corpus, day 2\n,\n" + table() + ",\n,\n",
    "line break": table(texts=[TEXTS[0], "não;\r\nsei", TEXTS[2]]),
    "text first": 'text,path\n"""Olá"", he said",001\n"não;\nsei",002\nstart,003',
    "ids": table(name="00{}"),
    "zeros lost": table(name="{}"),
    "backslashes": table(name="C:\\Users\\me\\wavs\\00{}.WAV"),
    "converted": table(name="00{}.mp3"),
    "ljspeech": typed("00{0}|1|{1}"),
    "raw tabs": "speaker\tsentence\tpath\n" + typed("ann lee\t{1}\t00{0}.wav"),
    "index": ",wav_filename,wav_filesize,transcript\n" + typed("{0},00{0}.wav,1,{1}"),
    "unquoted": typed("00{0}.wav,{1}"),
    "kaldi": typed("00{0} {1}"),
}  # fmt: skip


@pytest.mark.parametrize("form", TABLES)
def test_any_way_of_saving_a_table_gives_the_same_clips(source, prepared, said, form):
    name = "list.txt" if form in ("unicode text", "kaldi") else "list.CSV"
    folder = source({**CLIPS, name: TABLES[form]})
    assert prepared(folder) == prepared(folder / name) == EXPECTED
    assert "leaving out" not in said.text and ("Windows-1252" in said.text) == (form == "code page")


@pytest.mark.slow
@given(
    st.lists(st.text('ab"\n\t,;| é', min_size=1).filter(str.strip), min_size=3, max_size=3),
    st.sampled_from(",;\t|"),
)
def test_what_a_spreadsheet_writes_is_read_back(source, prepared, texts, separator):
    folder = source({**CLIPS, "list.csv": table(texts=texts, delimiter=separator)})
    assert prepared(folder, ["text"]) == [(" ".join(text.split()),) for text in texts]


@pytest.mark.parametrize("separator", "\t|,")
def test_an_unbalanced_quote_swallows_no_rows(source, prepared, separator):
    texts = ['"It begins', "goes on", 'and ends"']
    rows = "\n".join(f"00{number}{separator}{text}" for number, text in enumerate(texts, 1))
    assert prepared(source({**CLIPS, "list.csv": rows}), ["text"]) == [(text,) for text in texts]


@pytest.mark.parametrize(("text", "encoding"), [("да", "cp1251"), ("było", "cp1250"), ("你好", "gbk")])
def test_other_code_pages_are_not_guessed(source, prepared, text, encoding):
    folder = source({**CLIPS, "list.csv": table(texts=["a", text]).encode(encoding)})
    with pytest.raises(UserError, match=r"list\.csv, line 3: .*--encoding"):
        prepared(folder)
    assert prepared(folder, encoding=encoding) == [(0.1, "a"), (0.2, text)]


@pytest.mark.parametrize(
    "rows",
    [
        "file;start;end;text;speaker\ncall;0;0,5;one;ann\ncall;0,5;1,25;two;bob",
        "file,Start (ms),End (ms),text,speaker\ncall,0,500,one,ann\ncall,500,1250,two,bob",
        'file,begin,stop,text,speaker\ncall,0:00,0:00.5,one,ann\ncall,"00:00:00,500",0:01.25,two,bob',
        "file,offset,duration,text,speaker\ncall,0,.5,one,ann\ncall,5e-1,0.75,two,bob",
    ],
)
def test_segments_of_a_recording(source, prepared, rows):
    folder = source({"call.wav": 2, "list.csv": rows})
    keys = ("offset", "duration", "text", "speaker")
    assert prepared(folder, keys) == [(0, 0.5, "one", "ann"), (0.5, 0.75, "two", "bob")]


def test_rows_that_cannot_be_used_are_named(source, prepared, said):
    rows = "path,text\nann/1.wav,yes\nbob/2.wav,gone\n1,which\ncat/3.wav,this\ncat/3.wav,that\n"
    folder = source({"ann/1.wav": 0.1, "bob/1.wav": 0.2, "ann/2.wav": 0.3, "cat/3.wav": 0.4, "t.csv": rows})
    assert prepared(folder) == [(0.1, "yes")]
    for part in ('line 3: "bob/2.wav" is not there', 'line 4: "1" may be', "1 with different", "ann/2.wav"):
        assert part in said.text


@pytest.mark.parametrize(
    "files",
    [
        {"all.csv": "a,one\nb,two", "my_train.csv": "a,one", "val.csv": "b,two", "a.wav": 0.1, "b.wav": 0.2},
        {"t.csv": "id,text,split\na,one,Train\nb,two,validation", "a.wav": 0.1, "b.wav": 0.2},
        {"train/a.wav": 0.1, "train/a.txt": "one", "dev/a.wav": 0.2, "dev/metadata.csv": "a,two"},
    ],
)
def test_the_sources_own_splits_are_kept(source, prepared, files):
    assert prepared(source(files)) == {"train": [(0.1, "one")], "dev": [(0.2, "two")]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("path,start,end,text\n001,n/a,1,a", 'line 2: the start "n/a" is not a time'),
        ("path,start,end,text\n001,2,1,a", "line 2: it ends at 1 s and starts at 2 s"),
        ("path,start,end,text\n001,0,0,1,a", "line 2: it has 5 cells, not 4"),
        ("path,start,end,text\n001,20,90,a", "(?s)no usable recording.*not in milliseconds"),
        ("path,text,speaker\n001,a, b,ann", "line 2: it has 4 cells"),
        ("path,speaker\n001,ann", "--text-column. The columns are path, speaker"),
        ("path,text\ngone.wav,a", '(?s)no usable recording.*"gone.wav" is not there'),
        ("", "no rows that name a recording"),
        (b"PK\3\4....[Content_Types].xml", "is a workbook"),
        ("a" * 4_000_001, "line 1 is longer than 4,000,000"),
    ],
    ids=range(10),
)
def test_an_invalid_table_is_explained(source, prepared, tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        prepared(source({**CLIPS, "list.csv": rows}) / "list.csv")
    assert not (tmp_path / "dest").exists()


@pytest.mark.parametrize(("column", "text"), [("gender", "own"), ("label", "own"), ("text", "listed")])
def test_only_a_table_of_transcripts_overrules_a_recordings_own(source, prepared, column, text):
    folder = source({"a.wav": 0.1, "a.txt": "own", "about.csv": f"file,{column},set\na.wav,listed,B"})
    assert prepared(folder) == [(0.1, text)]


def test_a_workbook_in_the_folder_is_named(source, prepared):
    with pytest.raises(UserError, match=r"list\.xlsx is a workbook.*CSV UTF-8"):
        prepared(source({**CLIPS, "list.xlsx": b"PK"}))


def test_columns_can_be_named(source, command, tmp_path):
    folder = source({**CLIPS, "list.csv": "x,de,en\n001,ja,yes"})
    assert command("prepare", "folder", folder, tmp_path)[0] == 2
    for column in ("EN", "3"):
        status, out, _ = command("prepare", "folder", folder, tmp_path, "--text-column", column)
        assert (status, out) == (0, f"{tmp_path / 'train.json'}\n")
        assert json.loads((tmp_path / "train.json").read_text())["text"] == "yes"


def test_an_archive_is_unpacked_but_never_outside(source, prepared, tmp_path):
    archive = shutil.make_archive(tmp_path / "mine", "zip", source({**CLIPS, "list.csv": table()}))
    assert prepared(tmp_path / "mine.zip") == EXPECTED
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr("../stray.txt", "a")
    with pytest.raises(UserError, match="leads out of its folder"):
        prepared(tmp_path / "mine.zip")
    assert not list(tmp_path.rglob("stray.txt"))


@pytest.mark.slow
def test_the_manifest_trains_as_it_is(source, tones, train, tmp_path):
    lines = read_manifests([tones / "val.json"], need_text=True)
    files = {f"{line.line}.wav": (tones / line.path).read_bytes() for line in lines}
    files |= {f"{line.line}.txt": line.text for line in lines} | {"1.wav": b"RIFF"}
    manifests = prepare_folder(source(files), tmp_path / "dest")
    assert train(train=manifests["train"], max_steps=2).steps == 2


def test_dest_may_name_the_manifest(source, tmp_path):
    folder, data = source({"a/1.wav": 1, "a/1.txt": "one", "b/1.wav": 1, "b/1.txt": "two"}), tmp_path / "data"
    prepare_folder(folder / "a", data)
    archive = shutil.make_archive(tmp_path / "b", "zip", folder / "b")
    assert prepare_folder(tmp_path / archive, data / "dev.jsonl") == {"dev": data / "dev.jsonl"}
    lines = read_manifests([data / "train.json", data / "dev.jsonl"], need_text=True)
    assert [(line.text, soundfile.info(line.path).duration) for line in lines] == [("one", 1), ("two", 1)]
    (folder / "b").rename(folder / "test")
    with pytest.raises(UserError, match=r"has the splits train, test, and .* is one manifest"):
        prepare_folder(folder, data / "all.json")


def test_a_manifest_of_other_recordings_is_not_lost(source, tmp_path, said):
    folder, data = source({"a/1.wav": 1, "a/1.txt": "one", "b/1.wav": 1, "b/1.txt": "two"}), tmp_path / "data"
    prepare_folder(folder / "a", data)
    source({"a/2.wav": 1, "a/2.txt": "more"})
    first = prepare_folder(folder / "a", data)["train"].read_text()
    assert [path.name for path in data.iterdir()] == ["train.json"]
    second = prepare_folder(folder / "b", data)["train"].read_text()
    assert "listed other recordings, and is kept as train.json.old1" in said.text
    prepare_folder(folder / "a", data)
    assert [path.read_text() for path in sorted(data.iterdir())] == [first, first, second]


SEGMENT = ("offset", "duration", "text")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('start_ms,end_ms\ncall,a,"1,500",2000', "1500 or 1.5"),
        ("start_ms,end_ms\ncall,a,1.500,2000", "1500 or 1.5"),
        ('start,end\ncall,a,0,"1,500"', "1500 or 1.5"),
        ('start,end\ncall,a,0.5,"1,500"', "1500 or 1.5"),
        ('start,end\ncall,a,"0,5",1.500', "1500 or 1.5"),
        ('start,end\ncall,a,"0,500","1,500"', (0.5, 1)),
        ("start,end\ncall,a,1.250,1.500", (1.25, 0.25)),
        ("start_ms,end_ms\ncall,a,500.000,1500.000", (0.5, 1)),
        ("start_ms,end_ms\ncall,a,500,1.5 s", (0.5, 1)),
    ],
)
def test_a_number_with_two_readings_needs_evidence(source, prepared, rows, expected):
    folder = source({"call.wav": 2, "list.csv": f"path,text,{rows}"})
    if isinstance(expected, str):
        with pytest.raises(UserError, match=f"line 2: the .* may mean {expected}"):
            prepared(folder)
    else:
        assert prepared(folder, SEGMENT) == [(*expected, "a")]


KALDI = {
    "audio/day 1.wav": 3,
    "audio/u1.wav": 1,  # Its name is that of an utterance from another recording.
    "data/test_clean/wav.scp": "call audio/day 1.wav\nnote /old/disk/u1.wav\n",
    "data/test_clean/segments": "u1 call 0.5 1.25\nu2 call 2 -1\nu3 note 0 0.5\nu4 call 0 1\nu5 lost 0 1\n",
    "data/test_clean/text": "u1 one, two\r\nu2\tthree\nu3 four\nu5 five\nu6 six\n",
    "data/test_clean/utt2spk": "u1 ann\nu2 bob\n",
}


def test_a_kaldi_folder(source, prepared, said):
    folder, keys = source(KALDI), (*SEGMENT, "speaker")
    clips = [(0.5, 0.75, "one, two", "ann"), (2, 1, "three", "bob"), (0, 0.5, "four", None)]
    assert prepared(folder, keys) == {"test": clips}
    for part in ("without a line in text", "line 4: lost", "line 5: u6"):
        assert part in said.text
    for path in ("data/test_clean", "data/test_clean/wav.scp"):
        assert prepared(folder / path, keys) == clips[:2]


@pytest.mark.parametrize(
    ("line", "is_read"),
    [
        ("b.wav", True),
        ("flac -c -d -s b.wav |", True),
        ("/kaldi/tools/sph2pipe -f wav -p -c 1 b.wav |", True),
        ("sox 'b.wav' -t wav -r 16000 - |", True),
        ("ffmpeg -i b.wav -f wav -ar 16000 -ac 1 - |", True),
        ("sph2pipe -f wav -p -c 1 stereo.wav |", False),
        ("sph2pipe -f wav -p -t 0:1 b.wav |", False),
        ("sox b.wav -t wav - speed 0.9 |", False),
        ("cat b.wav | sox -t wav - -t wav - trim 1 |", False),
        ("touch {ran}; cat b.wav |", False),
        ("touch {ran} |", False),
    ],
)
def test_a_command_in_wav_scp_is_never_run(source, prepared, said, tmp_path, line, is_read):
    lines = f"a c.wav\nb a.wav\nc {line.format(ran=tmp_path / 'ran')}"
    folder = source({"a.wav": 1, "b.wav": 2, "c.wav": 3, "wav.scp": lines, "text": "a one\nb two\nc three"})
    soundfile.write(folder / "stereo.wav", np.zeros((8000, 2)), 8000)
    assert prepared(folder) == [(3, "one"), (1, "two")] + [(2, "three")] * is_read
    assert ("never runs" in said.text) != is_read and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("segments", ["u1 call 2 1", "u1 call 1", "u1 call a b", "u1 call 0 1\nu1 call 1 2"])
def test_invalid_kaldi_segments_are_named(source, prepared, segments):
    with pytest.raises(UserError, match=r"segments, line \d"):
        prepared(source(KALDI | {"data/test_clean/segments": segments}))


SRT = "1\n00:00:00,500 --> 00:00:01,500\n<i>Room</i>\n101\n\n2\n00:00:02,000 --> 00:00:03,000\nR&D <unk>\n"
VTT = (
    "WEBVTT - a call\nKind: captions\n\nNOTE not speech\n\nintro\n00:00.500 --> 00:01.500 align:start\n"
    "<v Ann>Room <00:01.000>101</v>\n\nNOTE\nnor this\n\nend\n00:02.000 --> 00:03.000\nR&amp;D &lt;unk&gt;\n"
)
TIMED = {
    "a.srt": SRT,
    "a.SRT": SRT.replace("\n", "\r\n").encode("utf-16"),
    "a.txt": SRT.replace("\n\n", "\n"),
    "a.wav.txt": SRT.replace("\n", "\n\n"),
    "a.vtt": VTT,
    "a.sbv": "0:00:00.500,0:00:01.500\nRoom 101\n\n0:00:02.000,0:00:03.000\nR&D <unk>",
    "A.txt": "[00:00.500 --> 00:01.500] Room 101\n[00:02.000 --> 00:03.000] R&D <unk>",
    "a.TXT": "4000 12000 Room 101\n16000 24000 R&D <unk>",
    "A.TXT": "0,5\t1,5\tRoom 101\n\\\t100\t200\n2.000000\t3.000000\tR&D <unk>",
    "A.lab": "500 1500 Room 101\n2000 3000 R&D <unk>",
    "a.lab": "0 5000000 sil\n5000000 9000000 Room\n9000000 15000000 101\n15000000 20000000 sil\n"
    "20000000 25000000 R&D\n25000000 30000000 <unk>",
}


@pytest.mark.parametrize(
    "layout",
    ["[{}s -> {}s] {}", "[{} - {}] {}", "({},{})\t{}", "{},{},{}", "{}|{}|{}", "{}-{} {}", "{} - {}: {}"],
)
@pytest.mark.parametrize("above", ["", "# call.sph\n\n", "start\tend\ttext\n"])
def test_labels_with_punctuation_between_their_times(source, prepared, layout, above):
    text = f"{above}{layout.format(0.5, 1.5, 'Room 101')}\n{layout.format(2.0, 2.75, 'yes')}"
    assert prepared(source({"a.wav": 3, "a.txt": text}), SEGMENT) == [(0.5, 1, "Room 101"), (2, 0.75, "yes")]


@pytest.mark.parametrize(
    ("header", "is_known"),
    [
        *(
            (f"path,{times},text\n", True)
            for times in ("onset,offset", "tmin,tmax", "segment_start,segment_end")
        ),
        *((header, False) for header in ("path,start_frame,end_frame,text\n", "")),
    ],
)
def test_columns_of_times_are_used_or_reported(source, prepared, said, header, is_known):
    clips = prepared(source({"a.wav": 3, "a.csv": f"{header}a.wav,1,2,oh yes"}), SEGMENT)
    assert clips == [(1, 1, "oh yes") if is_known else (None, 3, "oh yes")]
    assert ("columns 2 and 3 may be times" in said.text) != is_known


@pytest.mark.parametrize("name", TIMED)
def test_times_in_a_transcript_become_segments(source, prepared, said, name):
    folder = source({"a.wav": 3, name: TIMED[name]})
    assert prepared(folder, SEGMENT) == [(0.5, 1, "Room 101"), (2, 1, "R&D <unk>")]
    assert "warning" not in said.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 23800 She had your suit.", [(0, 2.975, "She had your suit.")]),
        ("0:00\nyes\n0:02\nno", [(0, 2, "yes"), (2, 1, "no")]),
        ("[00:01.00]yes", [(1, 2, "yes")]),
        ("0 10000000 sil -12.5\n10000000 30000000 yes -33.1", [(1, 2, "yes")]),
        *(
            (text, None)
            for text in ["up 1.5-2.5 percent", "from 2.5\nto 1.5", "from 2.5\nto 7.5", "1,250,500 men"]
        ),
        *(
            (text, None)
            for text in ["1 2 3", "1 2 three", "1 2 3\n4 5 6", "10:30 is fine", "9:00-10:00 is fine"]
        ),
        *((text, None) for text in ["2000 1999 went", "meet at\n10:30 or\n11:00", "a --> b", "0.5 of it"]),
    ],
)
def test_times_are_told_from_spoken_numbers(source, prepared, text, expected):
    plain = [(None, 3, " ".join(text.split()))]
    assert prepared(source({"a.wav": 3, "a.txt": text}), SEGMENT) == (expected or plain)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 96000 no unit fits", "line 1: .* no unit clearly fits"),
        ("1999 2000 were good years", "line 1: .* no unit clearly fits"),
        ("0.0 1.0 a\nb\n2.0 3.0 c", "line 2: it has no start and end"),
        (SRT.replace("00:00:02,000", "00:00:2,000"), "cannot be read"),
        ("Title\n" + SRT, "comes before the first time"),
        ("yes [00:00:01] no", "cannot be read"),
        ('File type = "ooTextFile"', "cannot be read"),
        ("a 1 0.10 0.50 yes\na 1 0.70 0.30 no", "cannot be read"),
        *(
            (text, "cannot be read")
            for text in [
                "a 1 ann 0.5 2.0 oh yes",
                "sw1-0001 0.000000 0.977625 yes",
                "Ann Lee Jr III\t0.5\t1.0\tyes\nBob\t1.5\t2.0\tno",
                "Speaker 1  0:00\nyes\n\nSpeaker 2  0:02\nno",
                "Ann (00:00):\nyes\nBob (00:02):\nno",
                "00:00:01 yes",
                "00:00:00:12 - 00:00:02:00\nyes",
                "[0.000]\nyes\n[2.500]\nno\n[3.000]",
                "0.50 yes\n2.50 no",
                "<|0.00|> yes<|2.00|>",
                '{"segments": [{"start": 0.5, "end": 2.0, "text": "yes"}]}',
            ]
        ),
        ("#\n0.5 1 yes\n1.5 2 no", "line 1: it has no start and end"),
        ("2.0\t1.0\tyes", "end is not after its start"),
    ],
)
def test_unclear_times_never_become_text(source, prepared, text, cause):
    with pytest.raises(UserError, match=f"(?s)no usable recording.*{cause}"):
        prepared(source({"a.wav": 3, "a.txt": text}))


def test_a_plain_transcript_is_preferred_to_subtitles(source, prepared, said):
    folder = source({"a.wav": 3, "a.txt": "yes", "a.srt": SRT, "a.vtt": VTT, "b.srt": SRT})
    assert prepared(folder) == [(3, "yes")]
    assert "1 with text but no recording" in said.text and "b.srt" in said.text
