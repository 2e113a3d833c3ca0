"""Images as users store them, and the figures that are computed on them."""

import csv
import json
import random

import datasets
import numpy
import pictures
import pytest
import torch
from pictures import COLOURS, QUICK
from PIL import Image

import paredown
from paredown import ParedownError
from paredown.checkpoint.source import Source
from paredown.data.corpus import divide
from paredown.data.image_files import read_classes, read_scenes
from paredown.data.pictures import Picture
from paredown.data.scenes import Scene
from paredown.evaluation import texts
from paredown.evaluation.images import mean_iou
from paredown.evaluation.ranking import recall

DRAWN = [pictures.draw(random.Random(seed)) for seed in range(30)]


def eye_of(name="vit", **changes):
    return Source(pictures.make(name, **changes), **pictures.readers(name)).encoder(12)


def scenes(path, images=None):
    return read_scenes(str(path), None, images and str(images)).documents


def labels(path):
    return {shot.scene.images[0].rgb().tobytes(): shot.label for shot in eye_of().encode(scenes(path))}


def write(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def album(tmp_path):
    """A folder for each class, and the rows of a table beside it."""
    files = [write(tmp_path / "my photos" / COLOURS[c] / f"{n}.PNG", image) for n, (image, _, c, _) in enumerate(DRAWN)]
    return [{"Image": str(file.relative_to(tmp_path)), "Label": file.parent.name} for file in files]


def test_folders_tables_and_the_hub_give_the_same_labelled_images(album, tmp_path, monkeypatch):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, album[0], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"Image": row["Image"].replace("/", "\\")} for row in album)
    # Its classes are in another order than the model's, so only their names can be trusted.
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=sorted(COLOURS)))
    stored = datasets.Dataset.from_dict(
        {"image": [d[0] for d in DRAWN], "label": [r["Label"] for r in album]}, features
    )
    stored.to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": stored.to_iterable_dataset()})
    sources = "my photos", "rows.csv", lines(tmp_path / "rows.jsonl", album), "rows.parquet"
    expected = {image.tobytes(): colour for image, _, colour, _ in DRAWN}
    assert all(labels(source) == expected for source in (*(tmp_path / name for name in sources), "owner/photos"))


def test_coco_files_and_rows_of_one_caption_give_each_image_once(tmp_path):
    for number in (1, 2):
        write(tmp_path / f"val2017/{number}.jpg", DRAWN[number][0])
    captions = [(1, "one"), (2, "two"), (1, "again")]
    coco = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in (1, 2)],
        "annotations": [{"image_id": number, "caption": text} for number, text in captions],
    }
    (tmp_path / "annotations").mkdir()
    (file := tmp_path / "annotations/captions_val2017.json").write_text(json.dumps(coco, indent=1))
    table = lines(
        tmp_path / "rows.jsonl", ({"file_name": f"{number}.jpg", "caption": text} for number, text in captions)
    )
    for found in (scenes(file), scenes(table), scenes(table, tmp_path / "val2017")):
        assert [scene.captions for scene in found] == [("one", "again"), ("two",)]


def test_nlvr2s_files_name_their_images_by_identifier(tmp_path):
    for side in (0, 1):
        write(tmp_path / f"images/dev/7/dev-850-0-img{side}.png", DRAWN[side][0])
    rows = [
        {"identifier": f"dev-850-0-{n}", "sentence": "both", "label": truth}
        for n, truth in enumerate(("True", "False"))
    ]
    (shot,) = eye_of("blip pair").encode(scenes(lines(tmp_path / "dev.json", rows)))
    assert shot.texts == (("both", "true"), ("both", "false"))
    assert [picture.rgb().tobytes() for picture in shot.scene.images] == [each[0].tobytes() for each in DRAWN[:2]]


def test_masks_lie_beside_images_and_their_numbers_become_classes(tmp_path):
    write(tmp_path / "images/a/x.jpg", Image.new("RGB", (4, 1)))
    write(tmp_path / "annotations/a/x.png", Image.fromarray(numpy.array([[0, 1, 7, 255]], dtype=numpy.uint8)))
    (scene,), eye = scenes(tmp_path), eye_of("segmenter", ignore_label=0)
    assert eye.task.classes_of(scene, eye, (4, 1)).tolist() == [[-1, 0, 6, -1]]
    with pytest.raises(ParedownError, match="has the number 7, and the model has 7 classes"):
        eye.task.classes_of(scene, eye_of("segmenter"), (4, 1))


def test_a_view_of_a_mask_stays_on_its_image():
    eye, (image, mask, colour, _) = eye_of("segmenter"), DRAWN[0]
    big = [Picture.of(pictures.encoded(each.resize((96, 80), Image.Resampling.NEAREST)), "") for each in (image, mask)]
    agreements = []
    for seed in range(20):
        window, classes = eye.task._window(eye.shot(Scene((big[0],), mask=big[1])).varied(random.Random(seed)), eye)
        bright = torch.tensor(numpy.array(window).max(2) > 70)[2::4, 2::4]
        agreements.append((bright == (classes == colour)).float().mean())
    assert torch.stack(agreements).mean() > 0.93


@pytest.mark.parametrize("kind", ["cmyk", "transparent", "16 bits", "rotated"])
def test_an_image_is_read_as_a_viewer_shows_it(kind, tmp_path):
    grey = numpy.tile(numpy.array([255, 255, 64, 128], dtype=numpy.uint8), (2, 1))
    path, plain = tmp_path / "a.tiff", Image.fromarray(grey)
    if kind == "cmyk":
        plain.convert("CMYK").save(path)
    elif kind == "transparent":
        Image.fromarray(numpy.dstack([grey * (grey < 255), 255 * (grey < 255)]).astype(numpy.uint8)).save(path)
    elif kind == "16 bits":
        Image.fromarray(grey.astype(numpy.uint16) * 257).save(path)
    else:
        (exif := Image.Exif())[0x0112] = 6
        plain.rotate(90, expand=True).save(path := tmp_path / "a.png", exif=exif)
    assert Picture.of(path, "").rgb().tobytes() == plain.convert("RGB").tobytes()


def test_no_image_is_both_held_out_and_learnt_from(album, tmp_path):
    def parts(data, held_out=()):
        corpus = divide(
            [read_scenes(str(data), None, None)],
            [read_scenes(str(f), None, None) for f in held_out],
            eye_of(),
            10**6,
            10**6,
            0,
        )
        return corpus, [
            {shot.scene for shot in part}
            for part in (corpus.first_pass(), corpus.validation, *corpus.held_out.values())
        ]

    _, (learnt, validation, held_out) = parts(tmp_path / "my photos")
    assert len(learnt) + len(validation) + len(held_out) == len(learnt | validation | held_out) == 30 and held_out
    relabelled = [row | {"Label": "red"} for row in album]
    assert parts(lines(tmp_path / "other.jsonl", relabelled))[1][2] == held_out
    corpus, (learnt, _, held_out) = parts(tmp_path / "my photos", [lines(tmp_path / "test.jsonl", relabelled[:10])])
    assert not learnt & held_out and "10 images that are also in --eval-data" in corpus.notes[0]


def test_one_folder_is_no_class_and_stray_tables_and_splits_are_noticed(tmp_path):
    for number, (image, *_) in enumerate(DRAWN[:3]):
        write(tmp_path / f"train/Images/{number}.png", image)
    (tmp_path / "train/notes.json").write_text('{"camera": "old"}')
    reading = read_scenes(str(tmp_path / "train"), None, None)
    assert [scene.label for scene in reading.documents] == [None] * 3 and "1 tables" in reading.notes[0]
    (tmp_path / "train/captions.txt").write_text("image,caption\n0.png,a dog\n0.png,a pet\n")
    assert [scene.captions for scene in scenes(tmp_path / "train")] == [("a dog", "a pet")]
    lines(tmp_path / "test.jsonl", [{"image": "1.png"}])
    with pytest.raises(ParedownError, match="both train and test"):
        scenes(tmp_path)


@pytest.mark.parametrize(("first", "expected"), [(0, [0, 1, 2, 3, 4, 5]), (1, [-1] * 6)])
def test_numbered_folders_are_classes_only_if_they_start_at_zero(first, expected, tmp_path):
    images = [write(tmp_path / str(first + number) / "a.png", DRAWN[number][0]) for number in range(6)]
    assert [labels(tmp_path)[Image.open(file).tobytes()] for file in images] == expected


def test_a_sorted_table_that_is_too_large_to_hold_is_refused(tmp_path, monkeypatch):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=COLOURS))
    datasets.Dataset.from_dict({"image": [d[0] for d in DRAWN], "label": [0] * 29 + [1]}, features).to_parquet(
        tmp_path / "a.parquet"
    )
    monkeypatch.setattr("paredown.data.image_files.LOCAL_WINDOW", 20 * len(pictures.encoded(DRAWN[0][0])))
    with pytest.raises(ParedownError, match="only 1 of its 6 classes"):
        scenes(tmp_path / "a.parquet")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_an_image_that_broke_off_is_refused_when_the_data_is_read(kind, tmp_path):
    (tmp_path / "a.jpg").write_bytes(pictures.encoded(Image.effect_noise((64, 64), 50), kind)[:-300])
    with pytest.raises(ParedownError, match=r"a\.jpg: the image cannot be read"):
        scenes(tmp_path)


def test_folders_that_are_no_classes_give_no_accuracy(tmp_path):
    for number, (image, *_) in enumerate(DRAWN[:4]):
        write(tmp_path / f"photos/{2023 + number % 2}/{number}.png", image)
    record = paredown.evaluate(pictures.make("vit"), data=tmp_path / "photos", **pictures.readers("vit"), **QUICK)
    assert "accuracy" not in record["models"][0] and "2 labels in the data are not among" in record["notes"][0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "absent.png"}, r"line 2: the image absent\.png is not in .* --images"),
        ({"image": "rows.jsonl"}, "line 2: the image cannot be read"),
        ({"image": None, "label": 1}, "line 2: expected an image"),
        ({"photo": "a.png"}, "line 2 has no column 'image'.*'photo'.*--column"),
        ({"image": "a.png", "questions": ["a", "b"], "answers": ["c"]}, "line 2 has 2 questions"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    write(tmp_path / "a.png", DRAWN[0][0])
    with pytest.raises(ParedownError, match=message):
        scenes(lines(tmp_path / "rows.jsonl", [{"image": "a.png"}, row]))


@pytest.mark.parametrize(
    "content",
    [
        ["cat", "dog"],
        {"1": "dog", "0": "cat"},
        {"0": ["n1", "cat"], "1": ["n2", "dog"]},
        [{"name": "cat", "id": "n1"}, {"name": "dog"}],
    ],
)
def test_classes_are_read_in_their_usual_forms(content, tmp_path):
    (tmp_path / "classes.json").write_text(json.dumps(content))
    assert [names[0] for names in read_classes(str(tmp_path / "classes.json"))] == ["cat", "dog"]


def test_recall_counts_a_row_once_whichever_of_its_columns_is_found():
    scores = torch.tensor([[0.9, 0.8, 0.1], [0.7, 0.2, 0.5], [0.1, 0.2, 0.3]])
    right = torch.tensor([[1, 1, 0], [0, 0, 1], [0, 0, 0]]).bool()
    assert [recall(scores, right, k) for k in (1, 2, 10)] == [0.5, 1, 1]


def test_mean_iou_leaves_out_absent_classes():
    assert mean_iou(torch.tensor([[3, 1, 0], [0, 4, 0], [0, 0, 0]])) == pytest.approx((3 / 4 + 4 / 5) / 2)


def test_vqa_accuracy_is_the_official_one_and_forgives_spelling():
    assert [texts.answer_accuracy("red", ["red"] * n + ["blue"] * (10 - n)) for n in range(5)] == pytest.approx(
        [0, 0.3, 0.6, 0.9, 1]
    )
    same = [("Two.", "2"), ("the t - shirt", "T-shirt"), ("cup , book", "book, cup"), ("1, 000", "1000")]
    assert all(texts.answer_accuracy(answer, [given]) == 1 for answer, given in same)
    assert texts.answer_accuracy("cup", ["book, cup"]) == 0


def test_captions_are_scored_without_case_or_punctuation_and_spice_where_it_is_installed(monkeypatch):
    references = [["A dog runs on the grass ."], ["Two cats sleep in a box."], ["一只狗在草地上跑"]]
    right = texts.caption_scores(
        ["a dog runs on the grass", "two cats sleep in a box", "一 只 狗 在 草 地 上 跑"], references
    )
    assert right == pytest.approx({"cider": 10, "bleu4": 1, "rouge_l": 1})
    monkeypatch.setattr(texts, "_has_spice", lambda: True)
    monkeypatch.setattr("pycocoevalcap.spice.spice.get_stanford_models", lambda: None)
    monkeypatch.setattr("pycocoevalcap.spice.spice.Spice.compute_score", lambda _, wanted, found: (len(found), []))
    wrong = texts.caption_scores(["sky"] * 3, references)
    assert wrong["cider"] == wrong["rouge_l"] == 0 and wrong["spice"] == 3
