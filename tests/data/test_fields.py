"""The whole question, the right answer, and every image."""

import base64

import pytest

from cfr_ray import SettingsError
from tests import tiny

QA = {"question": "Which one?", "answer": "x"}
BASE64 = base64.b64encode(tiny.png()).decode()


def chat(*contents, **last):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return {"messages": [*turns[:-1], turns[-1] | last]}


@pytest.mark.parametrize(
    ("row", "images"),
    [
        (QA | {"Röntgen": "red.png"}, 1),
        (QA | {"views": ["red.png", "blue.png"]}, 2),
        (QA | {"image_2": "blue.png", "image_1": "red.png", "image_3": None}, 2),
        (QA | {"left_eye": "red.png", "right_eye": "blue.png"}, 2),
        (QA | {"name": "red.png", "where": "./red.png"}, 1),
        (QA | {"image": "/data/local-files/?d=media/re%64.png"}, 1),
        (QA | {"meta": {"camera": 7, "front": "red.png", "back": "blue.png"}}, 2),
        (QA | {"scans": "red.png; blue.png"}, 2),
        (QA | {"question": 'Is ![a](red.png) like <img alt="b" src="blue.png">?'}, 2),
        (QA | {"question": "Fix ![a](logo.png) for me"}, 0),
        (chat([{"fileData": {"fileUri": "red.png"}}, {"text": "?"}], "x"), 1),
        (chat([{"image": {"source": {"bytes": BASE64}}}, {"text": "?"}], "x"), 1),
        (QA | {"blob": BASE64}, 1),
        (QA | {"image": BASE64}, 1),
        (QA | {"photo": {"path": "red.png", "bytes": None}}, 1),
        (QA | {"question": "<img>red.png</img> or <img>blue.png</img>?"}, 2),
        (chat([{"type": "image", "value": "red.png"}, {"type": "text", "value": "?"}], "x"), 1),
        (chat([{"type": "image"}, {"type": "text", "text": "?"}], "x") | {"pics": ["red.png"]}, 1),
        (QA | {"answer": "red.png"}, 0),
    ],
)
def test_images_are_found_by_what_they_are(save, check, row, images):
    result = check(save(row))
    assert result.problems == []
    assert result.samples[0].images == images and "<img>" not in result.samples[0].question


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (QA | {"imageId": 12}, "'imageId' is '12', which is not an image file"),
        (QA | {"scan": "gone.png"}, "image not found: gone.png"),
        (QA | {"left_eye": "red.png", "right_eye": "gone.png"}, "image not found: gone.png"),
        (QA | {"question": "<image>\nWhat?"}, "the text has <image>"),
        (QA | {"question": "What is <image 1>?"}, "the text has <image 1>"),
        (QA | {"volume": "gone.nii.gz"}, "image not found: gone.nii.gz"),
        (QA | {"clip": "a.mp4"}, "video is not supported: the row has 'clip'"),
        (QA | {"speech": {"array": [0], "sampling_rate": 8}}, "audio is not supported"),
        (chat([{"type": "input_audio", "input_audio": {}}], "x"), "audio is not supported"),
        (chat("<video>What?", "x"), "video is not supported"),
        (chat("Where?", "<bbox>"), "unfilled placeholder: <bbox>"),
        (chat("Hi", "x", weight=0), "rejected reply"),
        (chat("Hi", "x") | {"kto_tag": False}, "rejected reply: its 'kto_tag'"),
        ({"prompt": "Hi", "completion": "x", "label": False}, "rejected reply: its 'label'"),
        ({"prompt": "Hi", "rejected": "x"}, "no answer"),
        (QA | {"options": ["a", "b"], "answer": "E"}, "no such option"),
    ],
)
def test_a_row_that_would_be_learned_wrongly_is_refused(save, check, row, words):
    result = check(save(row))
    assert result.rows == 0 and words in result.problems[0]


LISTED = "Which one?\nA. oak\nB. trout"


@pytest.mark.parametrize(
    ("fields", "question", "answer"),
    [
        ({"choices": ["oak", "trout"], "answer": 1}, LISTED, "B"),
        ({"options": ["A. oak", "B. trout"], "answer": "B"}, LISTED, "B"),
        ({"options": "['oak', 'trout']", "answer": "trout"}, LISTED, "trout"),
        ({"options": {"A": "oak", "B": "trout"}, "answer": "B"}, LISTED, "B"),
        ({"choices": {"text": ["oak", "trout"], "label": ["A", "B"]}, "answer": "B"}, LISTED, "B"),
        ({"A": "oak", "B": "trout", "C": "", "answer": "B"}, LISTED, "B"),
        ({"option1": "oak", "option2": "trout", "answer": "2"}, LISTED, "B"),
        ({"question": LISTED, "options": ["oak", "trout"], "answer": 0}, LISTED, "A"),
        ({"passage": ["One.", "Two."]}, "One.\n\nTwo.\n\nWhich one?", "x"),
        ({"answer": [1, 2.5, 6, 7]}, "Which one?", "[1, 2.5, 6, 7]"),
        ({"answer": {"box": [1, 2], "name": "é"}}, "Which one?", '{"box": [1, 2], "name": "é"}'),
        ({"answer": ["pink", "red", "red"]}, "Which one?", "red"),
        ({"answer": ["lung", "lungs"]}, "Which one?", "lung"),
    ],
)
def test_the_whole_question_and_the_right_answer(save, check, fields, question, answer):
    result = check(save(QA | fields))
    assert result.problems == []
    assert (result.samples[0].question, result.samples[0].answer) == (question, answer)


def test_a_conversation_ends_at_its_last_reply_that_has_weight(save, check):
    result = check(save(chat("One?", "good", "Two?", "bad", weight=0)))
    assert [(s.question, s.answer) for s in result.samples] == [("One?", "good")]
    assert "weight of 0" in result.warnings[0]


def test_a_template_builds_the_question_from_any_keys(save, check):
    file = save({"Premise": "It {rains}.", "claim": "Wet?", "answer": "yes"})
    result = check(file, template="{premise}\\n\\n{claim} {{ok}}")
    assert result.samples[0].question == "It {rains}.\n\nWet? {ok}"
    assert result.read_as["question"] == "Premise, claim"
    assert "data.template names 'other'" in check(file, template="{claim}{other}").problems[0]


@pytest.mark.parametrize("template", ["{a.__class__}", "{a[0]}", "{a!r}", "{a:>999}", "{}", "{a"])
def test_a_template_takes_no_expression(save, check, template):
    with pytest.raises(SettingsError, match=r"data\.template"):
        check(save(QA), template=template)


SPEAKERS = [{"from": "Client", "value": "Hi"}, {"from": "Clerk 1", "value": "x"}]
OPTIONS = QA | {"options": ["oak", "trout"]}


@pytest.mark.parametrize(
    ("row", "words", "expected"),
    [
        ({"Frage?": "Which one?", "it's": "x"}, "no question", QA),
        ({"question": "Which one?", "diagnosis": "x"}, "no answer", QA),
        ({"image": "red.png", "label": "x"}, "no question", {"question": "What is this?"}),
        (QA | {"prompt": "Other?"}, "two candidates", QA),
        (chat("Hi", "x") | {"prompt": "Other?"}, "two candidates", {"question": "Hi"}),
        ({"conversations": SPEAKERS}, "unknown role", {"question": "Hi", "answer": "x"}),
        ({"text": "Hi", "labels": ["a", "b"]}, "several labels", {"answer": "a, b"}),
        (QA | {"image_id": "red"}, "not an image file", {"images": 1}),
        (QA | {"image_id": "green"}, "not an image file", {"images": 0}),
        (QA | {"id": "red"}, "names the file red.png", {"images": 1}),
        ({"file_name": "red.png", "text": "A jar."}, "no answer", {"answer": "A jar."}),
        (
            {"text": "?", "opa": "a", "opb": "b", "cop": 1, "why": "So."},
            "no answer",
            {"answer": "B"},
        ),
        (QA | {"image_id": 9}, "not an image file", {"images": 1}),
        (QA | {"image": "COCO_0009.png"}, "image not found", {"images": 1}),
        (QA | {"image": "C:\\scans\\red.png"}, "image not found", {"images": 1}),
        (QA | {"image": "red.png", "mask": "blue.png"}, "holds an image", {"images": 2}),
        (QA | {"left": "red.png", "right": "blue.png"}, "all hold images", {"images": 1}),
        (
            QA | {"question": "<img>red.png</img>?", "image": "blue.png"},
            "two places",
            {"images": 1},
        ),
        (QA | {"video": "a.mp4"}, "video is not", QA),
        (QA | {"story": "It is a fish."}, "'story'", {"question": "It is a fish.\n\nWhich one?"}),
        (QA | {"picks": ["oak", "trout"], "answer": "B"}, "'picks'", {"question": LISTED}),
        (QA | {"persona": "Be brief."}, "'persona'", {"system": "Be brief."}),
        (QA | {"rationale": "So y."}, "'rationale'", {"answer": "So y."}),
        (QA | {"long_answer": "y"}, "'long_answer'", {"answer": "y"}),
        (QA | {"earlier": [["Hi", "Hello"]]}, "'earlier'", QA),
        (OPTIONS | {"answer": 2}, "counted from 1", {"answer": "B"}),
        (QA | {"options": ["1", "0"], "answer": "1"}, "unclear answers", {"answer": "1"}),
        ({"text": "Hi", "answers": [1, 2, 6, 7]}, "each number", {"answer": "[1, 2, 6, 7]"}),
        (QA | {"split": "test"}, "holds out every row", QA),
    ],
)
def test_advice_works_when_it_is_pasted(save, follow, row, words, expected):
    save(name="my coco/COCO_0009.png").write_bytes(tiny.png())
    assert expected.items() <= follow(save(row), words)["samples"][0].items()


@pytest.mark.parametrize(
    ("second", "words", "rows"),
    [
        (chat("Hi", "bad", weight=0), "rejected reply", (1, 0)),
        ({"text": "Hi", "answer": "y", "fold": "test"}, "may mark test rows", (1, 1)),
        ({"text": "Hi", "answer": "y"}, "no test rows", (1, 1)),
    ],
)
def test_advice_that_leaves_rows_out_works_too(save, follow, second, words, rows):
    result = follow(save(QA, second), words)
    assert (result["rows"], result["test_rows"]) == rows


def test_an_ignored_key_is_listed_and_warned_of_only_if_it_seems_to_matter(save, check):
    file = save(QA | {"camera": 7, "notes": "The light was very low."})
    result = check(file)
    assert result.ignored == ["camera", "notes"] and "row 1: 'notes'" in result.warnings[0]
    assert "camera" not in str(result.warnings)
    assert "notes" not in str(check(file, ignore="notes").warnings)


def test_an_animations_other_frames_are_not_dropped_in_silence(save, check):
    file, frames = save(QA | {"image": "a.gif"}), [tiny.picture("blue", 0)]
    tiny.picture("red", 0).save(file.with_name("a.gif"), save_all=True, append_images=frames)
    assert "row 1: a.gif has several frames" in check(file).warnings[0]
