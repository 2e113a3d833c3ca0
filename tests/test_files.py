"""Data files as users really save them, and as no one should."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import random
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from paredown import ParedownError
from paredown.data import limits, streams
from paredown.data.choices import Question, holds_choices, read_choices
from paredown.data.corpus import divide
from paredown.data.image_files import read_classes, read_scenes
from paredown.data.pictures import Picture, picture_of
from paredown.data.reading import read
from paredown.data.samples import Encoder

TEXTS = ['One, "quoted"; and more.', "Zwei Bären\nin two lines", "今天天气很好，我们一起去公园散步。", "The end 😊"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CHAT = (("user", "Hi"), ("assistant", "Hello"))


def table(rows, delimiter=","):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


def documents(path, column=None, **options):
    return read(path, column, **options).documents


CLEAN = {
    "a.txt": "\n".join(TEXTS),
    "a.md": "\n".join(TEXTS),
    "a.jsonl": json_lines(ROWS),
    "a.ndjson": json_lines(ROWS),
    "lines.json": json_lines(ROWS),
    "a.json": json.dumps(ROWS, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, "\t"),
}
SAVED = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 LE": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "GB18030": lambda text: text.encode("gb18030"),
    "GB18030 BOM": lambda text: ("\ufeff" + text).encode("gb18030"),
}
PACKED = {
    ".gz": gzip.compress,
    ".BZ2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def expected(name):
    return ["\n".join(TEXTS)] if name.endswith((".txt", ".md")) else TEXTS


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends_change_nothing(name, way, save):
    reading = read(save(f"my 数据 [v1.2]*/a::b {name.upper()}", SAVED[way](CLEAN[name])), None)
    assert (reading.documents, reading.notes) == (expected(name), [])


@pytest.mark.parametrize("name", [*CLEAN, "a.parquet"])
def test_compression_changes_nothing(name, save):
    content = CLEAN[name].encode("utf-16") if name in CLEAN else parquet(ROWS)
    for ending, pack in PACKED.items():
        assert documents(save(name + ending, pack(content))) == expected(name)
    members = {f"data/{name}": content, f"__MACOSX/data/._{name}": b"\0\5", "data/.DS_Store": b"\0"}
    assert documents(save("a.zip", zipped(members))) == expected(name)


def test_parquet_that_pandas_names_after_its_inner_compression(save):
    assert documents(save("a.parquet.gz", parquet(ROWS, compression="gzip"))) == TEXTS


@pytest.mark.parametrize("ending", [*PACKED, ".zip"])
def test_a_download_that_broke_off_is_named(ending, save):
    content = json_lines({"text": str(random.Random(n).random())} for n in range(2000)).encode()
    packed = PACKED[ending](content) if ending in PACKED else zipped({"a.jsonl": content})
    with pytest.raises(ParedownError, match=rf"a\.jsonl\{ending} cannot be read"):
        read(save(f"a.jsonl{ending}", packed[: len(packed) // 2]), None)


def test_a_downloaded_folder_gives_its_tables_alone(save, tmp_path):
    save("data/train-0.parquet", parquet(ROWS[:2]))
    save("data/train-1.jsonl", json_lines(ROWS[2:]))
    for name in ("README.md", "LICENSE.txt", "dataset_infos.json", "__MACOSX/a.csv", "Thumbs.db", "~$a.csv", "a.py"):
        save(name, "{}")
    (tmp_path / "more").symlink_to("data")
    reading = read(str(tmp_path), None)
    assert reading.documents == TEXTS
    assert [note.split(": ")[1][:12] for note in reading.notes] == ["1 links to f", "1 files of o", "3 files that"]


def test_a_readme_among_running_text_is_read(save, tmp_path):
    save("README.md", "one"), save("guide.md", "two")
    assert documents(str(tmp_path)) == ["one", "two"]


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "€",
        "½±×÷§¶",
        "→←↑↓ ░▒▓ ╔═╗" * 50,
        "ÃÂ©Ã¤",
        "aЖ中ع😊ñ" * 99,
        "\x1b[0m\x07é",
        "# coding: gbk\ns = 'ü'",
        "+/v8-é",
    ],
)
def test_valid_utf8_is_always_read_as_utf8(text, save):
    assert documents(save("a.txt", text)) == [text]


def test_any_mix_of_characters_in_utf8_is_read_as_it_is(save):
    rng = random.Random(0)
    for _ in range(300):
        top = rng.choice([0x100, 0x800, 0xD000])
        text = "a" + "".join(chr(rng.randrange(32, top)) for _ in range(rng.choice([1, 2, 5, 40, 900])))
        assert documents(save("a.txt", text)) == [text]


@pytest.mark.parametrize("way", ["plain", "BOM", "UTF-16 LE", "UTF-16 BE", "GB18030"])
def test_the_sample_that_tells_the_encoding_may_end_inside_a_character(way, save, monkeypatch):
    text = "今天天气很好，我们一起去公园散步。 😊😊 " * 40
    for size in range(400, 480):
        monkeypatch.setattr(streams, "_SAMPLE", size)
        assert documents(save("a.txt", SAVED[way](text))) == [text]


@pytest.mark.parametrize("way", ["plain", "BOM", "UTF-16 LE", "UTF-16 BE", "GB18030"])
def test_a_long_text_may_have_no_space_at_all(way, save, monkeypatch):
    monkeypatch.setattr(streams, "_SAMPLE", 1000)
    assert documents(save("a.txt", SAVED[way](text := TEXTS[2] * 99))) == [text]


@pytest.mark.parametrize("times", [1, 200])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Zwei Bären gehen über die Brücke.", "cp1252"),
        ("Les élèves préfèrent l’été à Noël.", "cp1252"),
        ("It’s the café’s best", "cp1252"),
        ("今天天氣很好，我們一起去公園散步。", "big5"),
        ("今日は天気がいいので、公園を散歩します。", "shift_jis"),
        ("오늘은 날씨가 좋아서 공원을 산책합니다.", "euc_kr"),
        ("Сегодня хорошая погода, и мы идём в парк.", "cp1251"),
    ],
)
def test_other_encodings_are_refused_and_not_garbled(text, encoding, times, save):
    with pytest.raises(ParedownError, match=r"a\.txt, line 2 .* Save it as UTF-8"):
        read(save("a.txt", ("Plain\n" + f"{text}\n" * times).encode(encoding)), None)


@pytest.mark.parametrize("good", [3, 60_000])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_a_bad_byte_is_named_by_its_line(name, good, save):
    line = '"Zwei Bären gehen über die Brücke"\n'
    with pytest.raises(ParedownError, match=f"{name}, line {good + 1} has .* not UTF-8"):
        read(save(name, (line * good).encode() + line.encode("cp1252") + line.encode()), None)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above",
    [
        "My reviews\n",
        "Reviews, sorted; by date\n\nSecond title\n",
        "Text\n",
        "Reviews~\n~\n",
        "Exported~2024-01-01\nRows~4\n\n",
        "sep=~\n",
        "sep=~\nTitle\n",
        '# made by a "script", today\n',
    ],
)
def test_lines_above_the_header_are_skipped_and_counted(above, delimiter, save):
    content = above.replace("~", delimiter) + table(ROWS, delimiter).replace("text", " TEXT ", 1) + f"\n{delimiter}\n"
    count = sum(bool(line.strip("~")) for line in above.splitlines())
    for name, column in ((" TEXT ", None), ("Body", "body")):
        reading = read(save("a.csv", content.replace(" TEXT ", name)), column)
        assert (reading.documents, reading.notes) == (TEXTS, [f"a.csv: {count} lines above a header were skipped."])


@pytest.mark.parametrize("title", ["", "A title\n", "Sentences\n"])
def test_unclear_columns_are_listed_under_a_title_too(title, save):
    with pytest.raises(ParedownError, match=r"'body', 'kind'.*--column"):
        read(save("a.csv", f"{title}body,kind\nHello,text\nHow?,question\nBye,text\n"), None)


@pytest.mark.parametrize(
    ("content", "notes"),
    [
        ("text\nWell, yes.\nNo; never.\nMaybe.", 0),
        ('text\n"Well, yes."\nNo; never.\nMaybe.', 0),
        ('text,,\n"Well, yes.",,\nNo; never.,,\nMaybe.,,', 0),
        (',text\n0,"Well, yes."\n1,No; never.\n2,Maybe.', 0),
        ('Title\ntext\n"Well, yes."\nNo; never.\nMaybe.', 1),
        ('review\n"Well, yes."\nNo; never.\nMaybe.', 1),
        ('"Well, yes."\nNo; never.\nMaybe.', 1),
        ("Well, yes.\nNo; never.\nMaybe.", 1),
        ("sep=;\ntext\nWell, yes.\nNo; never.\nMaybe.", 1),
        ("text\nWell, yes.\ntext\nNo; never.\nMaybe.", 1),
    ],
)
def test_a_single_column_loses_no_row(content, notes, save):
    reading = read(save("a.csv", content), None)
    assert (reading.documents, len(reading.notes)) == (["Well, yes.", "No; never.", "Maybe."], notes)


@pytest.mark.parametrize("name", ["text", "review"])
def test_a_last_row_with_a_delimiter_is_no_header(name, save):
    assert documents(save("a.csv", f"{name}\nred; blue")) == ["red; blue"]


def test_tsv_may_hold_bare_quotes(save):
    assert documents(save("a.tsv", 'text\tlabel\n"Hi," she said\t1\n"Open\t0\nb\t1')) == [
        '"Hi," she said',
        '"Open',
        "b",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "1,The cat.\n2,The dog.\n", "line 2: it is not clear.*add a header"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"open\n3,c\n4,"d"\n', "line 4 has a quote"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 has a quote"),
        ("a.csv", "Text,text\na,b\n", "2 columns named 'text'"),
        ("a.csv", "messages\n\"[{'role': 'user', 'content': 'a'}]\"\n", "line 2: the messages are not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b" "c"}\n]', "line 3 is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3 is not JSON"),
        ("a.json", '[{"text": "a"},\n{"text": {}}]', "line 2, row 2: expected text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ' + "1" * 5000 + "}", "line 2 is not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_file_and_line(name, content, message, save):
    with pytest.raises(ParedownError, match=f"{name}.*{message}"):
        read(save(name, content), None)


def test_a_row_that_lacks_its_text_is_empty_and_no_other_cell_stands_in(save):
    rows = [{"id": "a", "text": "one", "label": 1}, {"id": "b", "label": 0}, {"label": 0}, {}, None]
    for order in (rows, rows[2:] + rows[:2]):
        reading = read(save("a.jsonl", json_lines(order)), None)
        assert (reading.documents, reading.notes) == (["one"], ["a.jsonl: 4 empty rows were skipped."])


def test_a_label_is_the_same_in_every_format(save):
    rows = [{"text": "a", "label": label} for label in (1.0, None, -1.0, 0.0)]
    for path in (save("a.csv", table(rows)), save("a.jsonl", json_lines(rows)), save("a.parquet", parquet(rows))):
        assert [getattr(text, "label", None) for text in documents(path)] == [1, None, None, 0]


def test_json_may_be_cut_into_chunks_anywhere(save, monkeypatch):
    rows = [*TEXTS, -12.5e-7, {"text": "a", "more": [True, None, {"b": "\\"}]}, 1234567890123456789012345]
    for size in range(1, 40):
        monkeypatch.setattr("paredown.data.json_rows.chunks", lambda file, size=size: streams.chunks(file, size))
        for content in (json.dumps(rows), json.dumps(rows, indent=1), json_lines(rows)):
            assert documents(save("a.jsonl", content)) == [*TEXTS, "-1.25e-06", "a", "1234567890123456789012345"]


def test_chats_are_the_same_in_any_spelling_and_format(save):
    messages = [{" Role": "USER ", "Content": "Hi"}, {"From ": " Gpt", "VALUE": "Hello"}]
    assert documents(save("a.jsonl", json_lines([{" Messages ": messages}]))) == [CHAT]
    assert (
        documents(save("b.jsonl", "\ufeff" + json_lines([messages]) + "\ufeff" + json_lines([messages]))) == [CHAT] * 2
    )
    assert documents(save("a.csv", table([{"id": 1, "messages": json.dumps(messages)}], ";"))) == [CHAT]
    assert documents(save("b.csv", "Title\nPrompt ;Response\nHi;Hello"), prompts=True) == [CHAT[:1]]


@pytest.mark.parametrize("way", SAVED)
def test_prompts_questions_classes_and_captions_are_read_like_any_data(way, save, tmp_path):
    def saved(name, text):
        return save(name, PACKED[".gz"](SAVED[way](text)) if name.endswith(".gz") else SAVED[way](text))

    text, listed = TEXTS[2], f"{TEXTS[2]}\n\n dog \n"
    assert documents(saved("p.txt.gz", listed), prompts=True) == [(("user", text),), (("user", "dog"),)]
    assert read_classes(saved("classes.txt", listed)) == [(text,), ("dog",)]
    notes, path = [], saved("q.csv.gz", f"Quiz\nQuestion ;a;B;C;ANSWER\n\n{text};x;y;;b\n")
    assert holds_choices(path) and read_choices(path, notes) == [Question(text, ("x", "y"), 1)]
    assert notes == ["q.csv.gz: 1 lines above a header were skipped."]
    save("照片 1.0/a.b.JPG", encoded(Image.new("RGB", (4, 4)), "JPEG"))
    saved("照片 1.0/a.b.TXT", listed)
    rows = saved("t.csv", f"Photos\nImage ; Caption\n照片 1.0\\a.b.JPG;{text}\na.b.JPG;dog\n")
    for source in (rows, str(tmp_path / "照片 1.0")):
        assert [scene.captions for scene in read_scenes(source, None, None).documents] == [(text, "dog")]


def test_a_gap_among_choices_does_not_shift_their_letters(save):
    with pytest.raises(ParedownError, match="line 2 needs two choices or more, none of them empty"):
        read_choices(save("a.csv", "question,A,B,C,D,answer\nq,w,,y,z,C"), [])


def test_whatever_is_dropped_is_counted_in_later_windows_too_and_never_quoted(tokenizer, save, monkeypatch):
    monkeypatch.setattr("paredown.data.reading.LOCAL_WINDOW", 200)
    texts = [f"The secret number {number:02}" for number in range(40)]
    rows = [texts[0], "", *texts, "", "", texts[1], texts[2], "The secret exam"]
    data = read(save("a.csv", "The secret title\n" + table([{"id": 1, "text": text} for text in rows])), None)
    corpus = divide([data], [read(save("b.txt", rows[-1]), None)], Encoder(tokenizer, 64), 99, 99, seed=0)
    for _ in range(2):
        assert list(corpus.first_pass())
    assert sorted(corpus.notes) == [
        "a.csv, after its first window: 15 characters that are also in --eval-data were not used.",
        "a.csv, after its first window: 2 empty rows were skipped.",
        "a.csv, after its first window: 2 repeated rows or passages were used only once.",
        "a.csv: 1 empty rows were skipped.",
        "a.csv: 1 lines above a header were skipped.",
        "a.csv: 1 repeated rows or passages were used only once.",
    ]


def test_rows_of_one_token_are_counted(tokenizer, save):
    encoder = Encoder(tokenizer, 64)
    assert len(encoder.encode(documents(save("a.csv", "text\na\nThe cat sat.\nb")))) == 1
    assert encoder.notes[0].startswith("2 rows were skipped")


def test_files_and_images_that_are_not_used_are_counted(save, tmp_path):
    for number, name in enumerate(["images/a.png", "images/b.png", "masks/a.png", "masks/c.png", "images/d.heic"]):
        save(name, encoded(Image.new("L", (2, 2), number)))
    for name in ("images/Thumbs.db", "__MACOSX/images/a.png", "images/._a.png"):
        save(name, b"\0")

    def notes():
        return [note.split(": ")[1] for note in read_scenes(str(tmp_path), None, None).notes]

    assert notes() == ["1 files of other kinds were skipped.", "1 masks without an image were skipped."]
    save("a.csv", "image,caption\nimages/a.png,one\nimages/a.png,two")
    assert [note[:13] for note in notes()] == ["1 files of ot", "1 rows were j", "3 images that"]


def test_the_splits_of_a_downloaded_data_set_of_images_are_not_mixed(save, tmp_path):
    for split in ("train", "test"):
        save(f"data/{split}-00000.parquet", parquet([{"image": {"bytes": IMAGES["grey"]}}]))
    with pytest.raises(ParedownError, match="both train and test"):
        read_scenes(str(tmp_path), None, None)


GREY = numpy.tile(numpy.array([255, 255, 64, 128], dtype=numpy.uint8), (2, 1))
PLAIN = Image.fromarray(GREY)
(TURNED := Image.Exif())[0x0112] = 6
HOLLOW = Image.fromarray(GREY * (GREY < 255))
IMAGES = {
    "grey": encoded(PLAIN),
    "palette": encoded(PLAIN.convert("P"), "GIF"),
    "CMYK": encoded(PLAIN.convert("CMYK"), "TIFF"),
    "alpha": encoded(Image.merge("LA", (HOLLOW, HOLLOW.point(lambda value: 255 * bool(value))))),
    "clear colour": encoded(HOLLOW.convert("P"), transparency=0),
    "16 bits": encoded(Image.fromarray(GREY.astype("<u2") * 257)),
    "16 bits, clear": encoded(Image.fromarray(numpy.asarray(HOLLOW).astype("<u2") * 257), transparency=0),
    "16 bits, big-endian": encoded(Image.fromarray((GREY.astype("<u2") * 257).astype(">u2")), "TIFF"),
    "16 bits, PGM": encoded(Image.fromarray(GREY.astype("<u2") * 257), "PPM"),
    "32 bits": encoded(PLAIN.convert("I"), "TIFF"),
    "floats to 1": encoded(Image.fromarray(GREY.astype("f4") / 255), "TIFF"),
    "floats to 255": encoded(PLAIN.convert("F"), "TIFF"),
    "turned": encoded(PLAIN.rotate(90, expand=True), exif=TURNED),
    "turned TIFF": encoded(PLAIN.rotate(90, expand=True), "TIFF", exif=TURNED),
    "animated": encoded(PLAIN, "GIF", save_all=True, append_images=[HOLLOW]),
    "animated WebP": encoded(PLAIN, "WEBP", save_all=True, append_images=[HOLLOW], lossless=True),
}


@pytest.fixture
def hub(monkeypatch):
    """Makes these cells the column `image` of every data set on the hub."""
    import datasets

    def hub(*cells):
        rows = datasets.Dataset.from_list([{"image": cell} for cell in cells]).cast_column("image", datasets.Image())
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": rows.to_iterable_dataset()})
        return "owner/photos"

    return hub


@pytest.mark.parametrize("kind", IMAGES)
def test_an_image_looks_the_same_from_every_source(kind, save, hub):
    cell = {"bytes": IMAGES[kind], "path": None}
    sources = save("a.TIF", cell["bytes"]), save("a.parquet", parquet([{"image": cell}])), hub(cell)
    found = [read_scenes(source, None, None).documents[0].images[0] for source in sources]
    for picture in (*found, picture_of(Image.open(io.BytesIO(cell["bytes"])))):
        assert (picture.rgb().size, picture.rgb().tobytes()) == (PLAIN.size, PLAIN.convert("RGB").tobytes())


@pytest.mark.parametrize("mode", ["P", "I;16", "I"])
def test_a_mask_keeps_its_numbers(mode):
    numbers = [0, 1, 7, 255 if mode == "P" else 3000]
    mask = Image.new(mode, (4, 1))
    mask.putdata(numbers)
    if mode == "P":
        mask.putpalette(random.Random(0).randbytes(768))
    for picture in (picture_of(mask), Picture.of(encoded(mask, "TIFF"), "")):
        with picture.opened() as stored:
            assert numpy.asarray(stored).tolist() == [numbers]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM"])
def test_an_image_that_broke_off_is_named_with_its_row(kind, save):
    content = encoded(Image.effect_noise((64, 64), 50), kind)
    for size in (0, 20, len(content) // 2):
        save("cut.png", content[:size])
        with pytest.raises(ParedownError, match=r"a\.csv, line 2: the image cannot be read.*cut\.png"):
            read_scenes(save("a.csv", "image\ncut.png"), None, None)


def test_postscript_is_not_run_whatever_its_name(save, hub):
    content = encoded(PLAIN, "EPS")
    for source in (save("a.jpg", content), hub({"bytes": content, "path": None})):
        with pytest.raises(ParedownError, match="is none of JPEG"):
            read_scenes(source, None, None)


@pytest.mark.parametrize("name", ["https://photos.invalid/a.png", "file:///a.png", r"\\server.invalid\a.png"])
def test_an_address_is_not_fetched(name, save, hub):
    for source in (save("a.jsonl", json_lines([{"image": name}])), hub({"bytes": None, "path": name})):
        with pytest.raises(ParedownError, match="is an address, and none is fetched"):
            read_scenes(source, None, None)


def test_a_row_from_the_hub_opens_no_file_outside_the_folder_of_images(save, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    private, _ = save("private.png", IMAGES["grey"]), save("given/a.png", IMAGES["grey"])
    for name, folder in (("private.png", None), (private, None), (private, "given"), ("../private.png", "given")):
        with pytest.raises(ParedownError, match="may name only files in the folder --images"):
            read_scenes(hub({"bytes": None, "path": name}), None, folder)
    assert read_scenes(hub({"bytes": None, "path": "a.png"}), None, "given").documents


@pytest.mark.parametrize(
    ("path", "fetched"),
    [
        ("hf://datasets/owner/photos@main/a.png", True),
        ("zip://a.png::hf://datasets/owner/photos@main/a.zip", True),
        ("hf://datasets/owner/photos-private@main/a.png", False),
        ("hf://datasets/owner/photos@main/../other/a.png", False),
    ],
)
def test_only_a_data_sets_own_files_are_fetched(path, fetched, hub, monkeypatch):
    source, opened = hub({"bytes": None, "path": path}), []
    monkeypatch.setattr("datasets.utils.file_utils.xopen", lambda *a: opened.append(a[0]) or io.BytesIO(IMAGES["grey"]))
    with contextlib.nullcontext() if fetched else pytest.raises(ParedownError, match="is an address"):
        read_scenes(source, None, None)
    assert opened == [path] * fetched


def test_the_limits_are_exact(save, monkeypatch):
    def nested(levels):
        return save("a.jsonl", '{"text": "a", "b": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")

    assert documents(nested(limits.NESTING)) == ["a"]
    with pytest.raises(ParedownError, match="limit of 100 levels"):
        documents(nested(limits.NESTING + 1))
    monkeypatch.setattr(limits, "ROW", 100_000)
    assert len(documents(save("a.json", json.dumps(["a" * 99_998] * 9)))) == 9
    assert len(documents(save("a.csv", "text\n" + f"{'a' * 100_000}\n" * 9))) == 9
    for name, content in {
        "a.json": json.dumps(["a", "a" * 99_999]),
        "a.csv": 'text\n"' + "a\n" * 50_001 + '"',
        "a.parquet": parquet([{"text": "a" * size} for size in (1, 100_001, 1)]),
    }.items():
        with pytest.raises(ParedownError, match=r"(line|row) [12].* limit of 100,000"):
            documents(save(name, content))


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from paredown import ParedownError
from paredown.data import image_files, reading
reading.LOCAL_WINDOW = 20_000_000
for path in sys.argv[1:]:
    try:
        if path.endswith(".png"):
            image_files.read_scenes(path, None, None)
        print(len(reading.read(path, None, prompts="prompts" in path).documents), "documents")
    except ParedownError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a cap on memory")
def test_what_is_past_a_limit_is_refused_within_caps_on_memory_and_time(save):
    def endless(start, filling=b"a"):  # 4 GB, from members that gzip joins
        return gzip.compress(start) + gzip.compress(filling * (4_000_000 // len(filling))) * 1000

    def png(side):
        header = b"IHDR" + struct.pack(">II", side, side) + IMAGES["grey"][24:29]
        return IMAGES["grey"][:12] + header + struct.pack(">I", zlib.crc32(header)) + IMAGES["grey"][33:]

    row, levels, pixels = (f"limit of {n:,} " for n in (limits.ROW, limits.NESTING, limits.PIXELS))
    cases = {
        "a.jsonl.gz": (endless(b'{"text": "'), row),
        "array.json.gz": (endless(b'[{"text": "'), row),
        "object.json.gz": (endless(b'{"text": "'), f"limit of {limits.JSON_OBJECT:,} "),
        "rows.json.gz": (endless(b"[", b'"%s",' % (b"a" * 1000)), "20000 documents"),
        "a.csv.gz": (endless(b"text\n"), row),
        "quote.csv.gz": (endless(b'text\n"', b"a" * 99 + b"\n"), row),
        "prompts.txt.gz": (endless(b""), row),
        "a.txt.gz": (endless(b""), "10 documents"),
        "a.parquet": (parquet([{"text": "a" * (limits.ROW + 1)}], compression="zstd"), row),
        "a.parquet.bz2": (bz2.compress(bytes(4_000_000)) * 1000, "limit of 100 times"),
        "deep.jsonl": ('{"a":' * 100_000, levels),
        "deep.json": ("[" * 100_000, levels),
        "deep.csv": (table([{"messages": '[{"a":' * 100_000}]), levels),
        "large.png": (png(11_000), pixels),
        "huge.png": (png(100_000), pixels),
    }
    paths = [save(name, content) for name, (content, _) in cases.items()]
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for line, (_, message) in zip(done.stdout.splitlines(), cases.values(), strict=True):
        assert message in line


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (",type,text\n0,text,hello\n1,code,there\n", "text"),
        (",text\n0,hello\n1,there\n", "text"),
        ("text,source,kind\nhello,content,question\nthere,web,answer\n", None),
    ],
)
def test_a_row_whose_cells_are_names_of_columns_is_no_header(content, column, save):
    assert documents(save("a.csv", content), column) == ["hello", "there"]


def test_rows_of_different_kinds_may_follow_each_other(save):
    rows = [{"instruction": "Hi", "output": "Hello", "text": "both"}, {"text": "alone"}]
    assert documents(save("a.jsonl", json_lines(rows))) == [CHAT, "alone"]


def test_chats_may_be_bare_lists_in_the_lines_of_a_json_file(save):
    messages = [{"role": role, "content": content} for role, content in CHAT]
    assert documents(save("a.json", json_lines([messages] * 2))) == [CHAT] * 2


def test_a_cell_may_hold_choices_with_their_labels(save):
    row = {"question": "q", "choices": json.dumps({"text": ["x", "y"], "label": ["A", "B"]}), "answer": "B"}
    assert read_choices(save("a.csv", table([row])), []) == [Question("q", ("x", "y"), 1)]


@pytest.mark.parametrize("place", [7, 400, 1300])
def test_gb18030_may_be_nearly_all_ascii(place, save):
    lines = [f"Line {number} of a plain report, with nothing odd in it." for number in range(3000)]
    lines[place:place] = [
        "今天天气很好，我们一起去公园散步。",
        "这个模型太大了，需要压缩以后才能使用。",
        "请把结果写在报告里。",
    ]
    assert documents(save("a.txt", "\n".join(lines).encode("gb18030"))) == ["\n".join(lines)]
