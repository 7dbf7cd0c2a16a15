"""Every form of the same rows gives the same samples."""

import csv
import datetime
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.checking import Checker
from cfr_ray.data.containers import json_rows
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.finding import find_files
from cfr_ray.data.image_files import read_image
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Turn
from cfr_ray.data.sources import split_argument
from tests import tiny

QUESTION = 'Which bin, "é"; or none?'
ROWS = [
    (f"images/{n}.png", answer) for n, answer in enumerate(["007", "1.50", "NA", "None", "true"])
]
IMAGES = {path: tiny.png(seed=path) for path, _ in ROWS}
CLEAN = [((Turn("user", (None, QUESTION)),), [IMAGES[path]], (answer,)) for path, answer in ROWS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set/images").mkdir(parents=True)
    for path, data in IMAGES.items():
        (tmp_path / "set" / path).write_bytes(data)
    return tmp_path / "set"


def read(data, split=0, **settings):
    checker = Checker(DataSettings(**settings))
    rows = checker.domain(find_files(Location.of(data)))[split]
    assert checker.problems.texts() == []
    return [(s.turns, [read_image(p).data for p in s.images], s.answers) for s in rows]


def turns(keys, speakers, *contents):
    return [dict(zip(keys, pair, strict=True)) for pair in zip(speakers, contents, strict=True)]


def llava(question, answer):
    return turns(("from", "value"), ("human", "gpt"), question, answer)


def chat(question, answer):
    return turns(("role", "content"), ("user", "assistant"), question, answer)


def parts(path):
    url = {"url": tiny.data_uri(IMAGES[path])}
    return [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": url}]


LAYOUTS = {
    "llava": lambda i, a: {"image": i, "conversations": llava(f"<image>\n{QUESTION}", a)},
    "marker after": lambda i, a: {"image": i, "conversations": llava(f"{QUESTION}\n<image>", a)},
    "no marker": lambda i, a: {"image": i, "conversations": llava(QUESTION, a)},
    "mllm-cl and coin": lambda i, a: {"question_id": 1, "image": i, "text": QUESTION, "answer": a},
    "sharegpt": lambda i, a: {"images": [i], "conversations": llava(f"<image>{QUESTION}", a)},
    "llama-factory": lambda i, a: {"images": [i], "messages": chat(f"<image>{QUESTION}", a)},
    "openai": lambda i, a: {"messages": chat(parts(i), [{"type": "text", "text": a}])},
    "alpaca": lambda i, a: {"instruction": QUESTION, "input": "", "output": a, "images": [i]},
    "typed": lambda i, a: {" Prompt": QUESTION, "RESPONSE": a, "Image Path": i.replace("/", "\\")},
    "from the parent": lambda i, a: {"query": QUESTION, "label": a, "file_name": f"set/{i}"},
}
JSON_FILES = {
    "array.json": json.dumps,
    "pretty.json": lambda rows: "\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n"),
    "lines.jsonl": lambda rows: "\ufeff\n" + "\r\n\r\n".join(map(json.dumps, rows)),
    "lines.json": lambda rows: "\n".join(map(json.dumps, rows)),
    "array.JSONL": json.dumps,
    "objects.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
}


@pytest.mark.parametrize("name", JSON_FILES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_json_layouts(folder, layout, name):
    (folder / name).write_bytes(JSON_FILES[name]([LAYOUTS[layout](*row) for row in ROWS]).encode())
    assert read(folder / name) == CLEAN


def table(header=("question", "answer", "image")):
    return [list(header), *([QUESTION, answer, path] for path, answer in ROWS)]


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        as_csv(table(), lineterminator="\n"),
        "\ufeff" + as_csv(table(), quoting=csv.QUOTE_ALL),
        "sep=;\n" + as_csv(table(), delimiter=";"),
        as_csv(table(), delimiter="\t"),
        as_csv([["Question"], ["Bins, March", "", ""], [], *table()]),
        as_csv([*table()[:3], [], ["", "", ""], table()[0], *table()[3:], []]),
        as_csv(table([" Question ", "LABEL ", " File_Name"])),
        as_csv([["", *row, ""] for row in table()]),
    ],
)
def test_csv_as_people_save_it(folder, text):
    (folder / "train.csv").write_bytes(text.encode())
    assert read(folder) == CLEAN


def test_other_names_encodings_and_image_roots_are_settings(folder, tmp_path):
    file = tmp_path / "rows.tsv"
    file.write_bytes(as_csv(table(["Frage", "text", "Bild"]), delimiter="\t").encode("utf-16"))
    columns = {"question": "frage", "answer": "text", "image": "Bild"}
    assert read(file, columns=columns, encoding="utf-16", images=str(folder)) == CLEAN


def test_xlsx_cells_read_as_they_are_shown(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["Bins"], [], *table(), ["When?", datetime.date(2024, 1, 2)], ["Sum?", 0]]:
        sheet.append(row)
    for cell, value, form in [("B4", 7, "000"), ("B5", 1.5, "0.00"), ("B8", True, "General")]:
        sheet[cell].value, sheet[cell].number_format = value, form
    book.save(folder / "train.xlsx")
    rows = read(folder)
    assert rows[:5] == CLEAN
    assert [row[2] for row in rows[5:]] == [("2024-01-02",), ("0",)]


def test_parquet_shards_with_embedded_images_and_named_labels(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": [answer for _, answer in ROWS]}}
    rows = [
        {"image": {"bytes": IMAGES[i], "path": None}, "label": n} for n, (i, _) in enumerate(ROWS)
    ]
    whole = pa.Table.from_pylist(
        rows, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    (tmp_path / "data").mkdir()
    pq.write_table(whole[:2], tmp_path / "data/train-00000-of-00002.parquet")
    pq.write_table(whole[2:], tmp_path / "data/train-00001-of-00002.parquet")
    pq.write_table(whole[:1], tmp_path / "data/validation-00000-of-00001.parquet")
    assert read(tmp_path, question=QUESTION) == CLEAN
    assert read(tmp_path, 1, question=QUESTION) == CLEAN[:1]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_face_image_folders(folder, tmp_path, name):
    header, *rows = table(["question", "answer", "file_name"])
    lines = "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows)
    (folder / name).write_text(as_csv([header, *rows]) if name.endswith("csv") else lines)
    assert read(folder) == CLEAN
    folder.rename(tmp_path / "train")
    assert read(tmp_path) == CLEAN


def test_one_metadata_file_over_train_and_test_folders_keeps_them_apart(folder):
    for split in ("train", "test"):
        (folder / split).mkdir()
        (folder / split / "a.png").write_bytes(tiny.png(seed=split))
    (folder / "metadata.csv").write_text("file_name,text,label\ntrain/a.png,q,x\ntest/a.png,q,y\n")
    assert [[row[2] for row in read(folder, split)] for split in (0, 1)] == [[("x",)], [("y",)]]


def test_class_folders_with_desktop_clutter(tmp_path):
    for split in ("Train", "val"):
        for path, answer in ROWS:
            (tmp_path / split / answer).mkdir(parents=True)
            (tmp_path / split / answer / "a.PNG").write_bytes(IMAGES[path])
            for clutter in (".DS_Store", "._a.PNG", "Thumbs.db"):
                (tmp_path / split / answer / clutter).write_bytes(b"x")
    assert read(tmp_path, question=QUESTION) == read(tmp_path, 1, question=QUESTION) == CLEAN


def test_json_answers_stay_as_typed(tmp_path):
    typed = ["0", "1.50", "1e3", "false", '"2024-01-02"', '["a", 2, "a"]', '[{"answer": "x"}]']
    (tmp_path / "train.jsonl").write_text(
        "\n".join(f'{{"question": "q", "answer": {t}}}' for t in typed)
    )
    expected = [("0",), ("1.50",), ("1e3",), ("false",), ("2024-01-02",), ("a", "2"), ("x",)]
    assert [row[2] for row in read(tmp_path)] == expected


def test_system_prompts_history_and_interleaved_images_keep_their_order(folder):
    row = {
        "system": "Be brief.",
        "history": [["Hello", "Hi"]],
        "instruction": "Is <image> like <image>",
        "input": "in colour?",
        "output": "yes",
        "images": list(IMAGES)[:2],
    }
    (folder / "train.json").write_text(json.dumps([row]))
    ((found, images, _),) = read(folder)
    assert [(turn.role, *turn.parts) for turn in found] == [
        ("system", "Be brief."),
        ("user", "Hello"),
        ("assistant", "Hi"),
        ("user", "Is", None, "like", None, "in colour?"),
    ]
    assert images == list(IMAGES.values())[:2]


def test_remote_files_and_their_images(folder):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http"
        remote = Location.of(
            f"s3://bucket/set?{options}&region=us-east-1&allow_bucket_creation=true"
        )
        remote.resolved[0].create_dir("bucket")
        for path, data in {**IMAGES, "train.csv": as_csv(table()).encode()}.items():
            (remote / path).write(data)
        assert split_argument(str(remote)) == ("set", remote)
        assert read(str(remote)) == CLEAN
    finally:
        server.stop()


@given(
    st.lists(st.dictionaries(st.text("ab", max_size=3), st.text() | st.integers() | st.none())),
    st.sampled_from([None, 1]),
)
def test_an_array_reads_as_the_standard_library_wrote_it(rows, indent):
    text = io.StringIO(json.dumps(rows, indent=indent))
    found = json_rows.json_rows(text, Columns(DataSettings()), lines=False)
    assert [row for _, row in found] == rows


@pytest.mark.parametrize(
    ("argument", "name"),
    [
        ("a/Med", "Med"),
        ("a/Med/", "Med"),
        ("a/Med/train.json", "Med"),
        ("a/x.csv", "x"),
        ("N=a/k=v", "N"),
        ("a/k=v/x", "x"),
    ],
)
def test_a_domains_name(argument, name):
    assert split_argument(argument)[0] == name


@pytest.mark.parametrize(("data", "rows"), [("vqa/Med", (400, 100)), ("text/banking", (600, 225))])
def test_the_benchmark_layouts(shared_data, check, data, rows):
    result = check(shared_data / data)
    assert result.problems == []
    assert (result.rows, result.test_rows) == pytest.approx(rows, rel=0.05)
