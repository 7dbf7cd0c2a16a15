"""Sets whose answers are a document's fields, and sets of boxes or masks, which are refused."""

import json

import pytest

from tests import tiny

FIELDS = '{"firm": "Oak", "sum": 1.50}'
BOX = "<annotation><object><bndbox><xmin>1</xmin></bndbox></object></annotation>"


@pytest.fixture
def folder(tmp_path):
    def write(*images, **texts):
        for name, text in (dict.fromkeys(images) | texts).items():
            (file := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(tiny.png(seed=name) if text is None else text.encode())
        return tmp_path / "set"

    return write


def answers(result):
    assert result.problems == []
    return [sample.answer for sample in result.samples]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}.png", "{}.json"),
        ("{}.png", "{}.txt"),
        ("{}.png", "{}.png.json"),
        ("{}.png", "{}.gt.txt"),
        ("{}.png", "labels/{}.json"),
        ("scans/{}.png", "scans/{}.json"),
        ("scans/{}.png", "fields/{}.txt"),
        ("train/img/{}.png", "train/key/{}.json"),
        ("train/train_{}.png", "train/train_{}.json"),
        ("images/train/{}.png", "labels/train/{}.json"),
    ],
)
def test_a_label_file_for_each_image(folder, check, image, label):
    texts = {label.format(1): FIELDS.replace(", ", ",\r\n "), label.format(2): "\ufeff{}"}
    result = check(folder(image.format(1), image.format(2), **texts), question="Read it.")
    assert answers(result) == [FIELDS, "{}"]
    assert result.read_as["answer"] == "label_file" and result.samples[0].images == 1


def test_images_and_label_files_that_lack_each_other_are_named(folder, check):
    data = folder("a.png", "b.png", "c.png", **{"a.txt": "12 Elm St\n", "b.txt": "", "d.txt": "x"})
    result = check(data, question="Read it.")
    assert result.samples[0].answer == "12 Elm St" and "d.txt" in result.warnings[0]
    assert "b.txt is empty" in result.problems[0] and "c.png has no label" in result.problems[0]


def test_of_several_label_files_those_with_boxes_are_left_and_the_user_chooses(folder, check):
    data = folder("img/a.png", **{"key/a.json": FIELDS, "box/a.txt": "1,2,3,4,5,6,7,8,Oak"})
    assert answers(check(data, question="?")) == [FIELDS]
    (problem,) = check(folder(**{"ocr/a.txt": "Oak"}), question="?").problems
    assert "--set data.ignore=key to learn files like ocr/a.txt ('Oak')" in problem
    assert answers(check(data, question="?", ignore="key")) == ["Oak"]


def test_class_folders_stay_the_answers_unless_the_label_files_are_chosen(folder, check):
    data = folder("ash/1.png", "oak/1.png", **{"ash/1.txt": "Thin.", "oak/1.txt": "Wide."})
    result = check(data, question="?")
    assert answers(result) == ["ash", "oak"] and "answer=label_file" in result.warnings[0]
    assert answers(check(data, question="?", columns={"answer": "label_file"})) == [
        "Thin.",
        "Wide.",
    ]


def test_folders_inside_a_class_are_reported(folder, check):
    assert "such as ash/young" in check(folder("ash/young/1.png"), question="?").warnings[0]


def coco(**annotation):
    images = [{"id": 5, "file_name": "a.png"}]
    return json.dumps({"images": images, "annotations": [{"image_id": 5, **annotation}]})


@pytest.mark.parametrize(
    ("images", "texts", "kind"),
    [
        (["images/a.png"], {"labels/a.txt": "0 0.5 0.5 0.2 0.1\n"}, "detection"),
        (["train/images/a.png"], {"train/labels/a.txt": "3 .5 .5 .2 .1"}, "detection"),
        (["JPEGImages/a.png"], {"Annotations/a.xml": BOX}, "detection"),
        (["a.png"], {"a.xml": BOX}, "detection"),
        (["a.png"], {"a.json": '{"shapes": [{"shape_type": "polygon"}]}'}, "detection"),
        (["a.png"], {"_annotations.coco.json": coco(bbox=[1, 2, 3, 4])}, "detection"),
        (["train2017/a.png"], {"annotations/a.json": coco(bbox=[], category_id=1)}, "detection"),
        (["a.png"], {"b.csv": "filename,label,xmin,ymin,xmax,ymax\na.png,x,1,2,3,4"}, "detection"),
        (["a.png"], {"b.jsonl": '{"image": "a.png", "objects": {"bbox": [[1]]}}'}, "detection"),
        (["images/a.png", "masks/a.png"], {}, "segmentation"),
        (["images/train/a.jpg", "annotations/train/a.png"], {}, "segmentation"),
        (["a.png", "a_mask.png"], {}, "segmentation"),
        (["a.png", "m.png"], {"b.csv": "image,label\na.png,m.png"}, "segmentation"),
    ],
)
def test_detection_and_segmentation_sets_are_refused_as_such(folder, check, images, texts, kind):
    result = check(folder(*images, **texts), question="?")
    assert result.rows == 0 and f"{kind} set" in result.problems[0]


def test_a_class_may_be_named_mask_and_masks_inside_classes_may_be_left_out(folder, check):
    data = folder("mask/1.png", "no_mask/1.png")
    assert answers(check(data, question="?")) == ["mask", "no_mask"]
    assert "data.ignore=masks" in check(folder("no_mask/1_mask.png"), question="?").problems[0]
    assert answers(check(data, question="?", ignore="masks")) == ["mask", "no_mask"]


def test_cocos_captions_are_joined_to_their_images(folder, check):
    result = check(folder("a.png", **{"c.json": coco(caption="A tree.", by="Kim")}), question="?")
    assert answers(result) == ["A tree."] and "annotations.by" in result.ignored


def test_a_column_for_each_field(folder, check):
    text = 'image,firm,sum,items\na.png,Oak,1.50,"[{""n"": 2}]"\na.png,,0,\n'
    data = folder("a.png", **{"rows.csv": text})
    assert "data.columns.answer=firm,sum,items" in check(data, question="?").problems[0]
    assert answers(check(data, question="?", columns={"answer": "firm,sum,items"})) == [
        '{"firm": "Oak", "sum": "1.50", "items": [{"n": 2}]}',
        '{"sum": "0"}',
    ]


def test_of_donuts_ground_truth_only_the_parse_is_the_answer(save, check):
    truth = f'{{"gt_parse": {FIELDS}, "meta": {{"version": 2}}}}'
    result = check(save({"file_name": "red.png", "ground_truth": truth}), question="?")
    assert answers(result) == [FIELDS] and result.ignored == ["ground_truth.meta"]


def test_label_studios_controls_are_fields_in_every_task(save, check):
    def task(**values):
        results = [{"from_name": name, "value": value} for name, value in values.items()]
        image = "/data/upload/1/00c0ffee-red.png"
        return {"data": {"image": image}, "annotations": [{"result": results}]}

    kind, stars = {"choices": ["oak"]}, {"rating": 4}
    result = check(save(task(kind=kind), task(stars=stars, kind=kind)), question="?")
    assert answers(result) == ['{"kind": "oak"}', '{"kind": "oak", "stars": 4}']


@pytest.mark.parametrize("empty", [[], {}, {"items": []}, {"sum": None}])
def test_an_empty_list_or_object_is_an_answer(save, check, empty):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": empty}]
    rows = {"question": "q", "answer": empty}, {"messages": turns}
    assert answers(check(save(*rows))) == [json.dumps(empty)] * 2
    assert "no answer" in check(save({"question": "q", "answers": []})).problems[0]
