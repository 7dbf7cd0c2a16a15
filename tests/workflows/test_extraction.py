"""Documents to JSON, from the files to the spreadsheet."""

import base64
import csv
import io
import json
import shutil

import openpyxl
import pytest
from PIL import Image

from cfr_ray import Agent, DataError
from cfr_ray.data.images import Picture
from cfr_ray.data.location import Location
from cfr_ray.report.predictions import write_predictions
from tests import tiny
from tests.serving.local import serving

QUESTION = "what colour"
SETTINGS = tiny.TRAINING | {"expert.closed": True, "train.validation": 0.3, "train.refit_rows": 0}
ROOMY = {"generate.max_tokens": 60, "expert.rank": 16, "expert.alpha": 16, "train.epochs": 20}


def document(*colours, form="PDF", seed=0, side=64, **options):
    first, *others = (tiny.picture(each, seed).resize((side, side)) for each in colours)
    first.save(
        file := io.BytesIO(), form, save_all=True, append_images=others, resolution=200, **options
    )
    return file.getvalue()


@pytest.fixture(scope="module")
def learned(trained, tmp_path_factory):
    """One-page PDFs, whose answers have their keys in either order."""
    root = tmp_path_factory.mktemp("documents")
    (folder := root / "forms").mkdir()
    for split, seeds in (("train", range(48)), ("test", range(48, 54))):
        rows = []
        for seed in seeds:
            colour = list(tiny.COLOURS)[seed % 3]
            (folder / f"{seed}.pdf").write_bytes(document(colour, seed=seed, side=256))
            pairs = [("is", colour), ("say", [{"a": "yes"}])][:: 1 if seed % 2 == 0 else -1]
            rows.append({"image": f"{seed}.pdf", "question": QUESTION, "answer": dict(pairs)})
        tiny.write_rows(folder / f"{split}.jsonl", rows)
    agent = Agent(home=shutil.copytree(trained.home, root / "home"))
    for name in ("bins", "colour"):
        agent.forget(name)
    return agent, agent.learn(folder, overrides=SETTINGS | ROOMY), folder


def test_objects_are_scored_by_field_and_shrinking_is_warned_of(learned, tmp_path):
    agent, done, _ = learned
    assert done.evaluation.fields == {"forms": {"is": 100, "say[].a": 100}}
    assert done.evaluation.wholly_right == {"forms": 100}
    (warning,) = done.warnings  # This backbone has one size, and cannot tile.
    assert "shrunk to 1/16" in warning and warning.endswith("--set backbone.model=ANOTHER_MODEL")
    agent.report(tmp_path / "report.html")
    assert "<td>say[].a</td>" in (tmp_path / "report.html").read_text()
    with agent._registry.mlflow() as client:
        assert "`is`: 100.0" in client.get_model_version("default", str(done.release)).description


def test_an_answer_keeps_to_the_schema_and_each_field_has_a_confidence(learned):
    agent, page = learned[0], document("green", seed=99)
    answer = agent.ask(QUESTION, page)
    assert json.loads(answer.answer) == {"is": "green", "say": [{"a": "yes"}]}
    assert list(answer.fields) == ["is", "say[0].a"]
    assert all(0.5 < each.confidence < 1 for each in answer.fields.values())
    own = agent.ask(QUESTION, page, schema={"enum": ["no"]})
    assert (own.answer, own.fields) == ('"no"', {})


def test_openais_file_part_is_a_document_and_any_object_means_the_experts_schema(learned, tmp_path):
    data = base64.b64encode(document("blue", seed=99)).decode()
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    parts = [{"type": "file", "file": file}, {"type": "text", "text": QUESTION}]
    with serving(learned[0], log=str(tmp_path / "log")) as api:
        reply = api.openai.chat.completions.create(
            model="auto",
            messages=[{"role": "user", "content": parts}],
            response_format={"type": "json_object"},
        )
        assert json.loads(reply.choices[0].message.content)["is"] == "blue"
        assert reply.cfr["fields"]["is"]["confidence"] > 0.5 and reply.cfr["warnings"] == []
        sizes = []
        for pages in (document("red"), document("red", "blue")):
            content = [{"type": "input_file", "file_data": base64.b64encode(pages).decode()}]
            asked = [{"role": "user", "content": content}]
            sizes.append(
                api.openai.responses.create(
                    model="base", input=asked, max_output_tokens=1
                ).usage.input_tokens
            )
        assert sizes[0] < sizes[1]
        parts[0]["file"] = {"file_id": "file-1"}
        body = {"messages": [{"role": "user", "content": parts}]}
        assert (
            "file_data"
            in api.http.post("/v1/chat/completions", json=body).json()["error"]["message"]
        )
    assert len([*(tmp_path / "log/images").glob("*.pdf")]) == 3


def test_a_correction_adds_a_field_that_may_be_absent(learned, tmp_path):
    agent = Agent(home=shutil.copytree(learned[0].home, tmp_path / "home"))
    (tmp_path / "fix.pdf").write_bytes(document("red", seed=77))
    answer = {"say": [{"a": "yes"}], "is": "red", "bin": "no"}
    fix = [{"image": str(tmp_path / "fix.pdf"), "question": QUESTION, "answer": answer}]
    agent.learn({"forms": fix}, extend=True, overrides={"train.max_steps": 2})
    schema = json.loads(agent._release("challenger").expert_set().readout["forms"].schema)
    assert (list(schema["properties"]), schema["required"]) == (["is", "bin", "say"], ["is", "say"])


def test_predict_writes_a_column_for_each_field(learned, tmp_path):
    agent, _, folder = learned
    assert agent.predict(folder, tmp_path / "out.csv").accuracy == 100
    first = next(csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig")))
    assert (first["is"], first["say[0].a"]) == ("red", "yes")
    assert float(first["is (confidence)"]) > 0.5


def test_text_stays_text_in_a_table(tmp_path):
    answer = '{"id": "007", "=note": "=A1", "total": 4.50, "iban": 12345678901234567890}'
    for name in ("out.xlsx", "out.csv"):
        write_predictions(Location.of(tmp_path / name), [{"id": 1, "answer": answer}])
    header, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    cells = {
        name.value: (cell.value, cell.data_type) for name, cell in zip(header, row, strict=True)
    }
    assert [cells[name] for name in ("id", "answer.id", "=note", "total", "iban")] == [
        (1, "n"),
        ("007", "s"),
        ("=A1", "s"),
        (4.5, "n"),
        ("12345678901234567890", "s"),
    ]
    assert """"007","'=A1",4.50,""" in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("form", ["PDF", "TIFF"])
def test_a_document_is_its_pages_in_order(form, tmp_path):
    (tmp_path / f"a.{form}").write_bytes(data := document("red", "green", "blue", form=form))
    pages = Picture("a", data).pages()
    channels = [
        max(range(3), key=page.load().resize((1, 1)).getpixel((0, 0)).__getitem__) for page in pages
    ]
    assert channels == [0, 1, 2] and len({page.digest for page in pages}) == 3
    tiny.write_rows(
        tmp_path / "train.jsonl", [{"image": f"a.{form}", "question": "a <image> b", "answer": "c"}]
    )
    assert Agent(home=tmp_path / "home").check(tmp_path, samples=True).samples[0].images == 3
    with pytest.raises(DataError, match="too many pages: long has over 32"):
        Picture("long", document(*["red"] * 33, form=form)).pages()


def test_a_huge_page_is_rendered_small_and_a_broken_pdf_is_named():
    Image.new("RGB", (20, 20)).save(file := io.BytesIO(), "PDF", resolution=0.1)
    assert max(Picture("poster", file.getvalue()).load().size) <= 2049
    with pytest.raises(DataError, match=r"a\.pdf cannot be read as a PDF"):
        Picture("a.pdf", b"%PDF-1.7 and no more").pages()


def test_a_pdf_is_read_however_a_row_gives_it_unless_it_is_only_cited(tmp_path):
    (tmp_path / "a.pdf").write_bytes(data := document("red", "blue"))
    encoded = base64.b64encode(data).decode()
    parts = [
        {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{encoded}"}},
        {"type": "input_file", "file_data": encoded},
        {"type": "document", "source": {"type": "base64", "data": encoded}},
    ]
    asked = [[{"role": "user", "content": [part, {"type": "text", "text": "q"}]}] for part in parts]
    rows = [{"messages": [*each, {"role": "assistant", "content": "a"}]} for each in asked]
    for key, value in (("pdf", "a.pdf"), ("scan", encoded), ("source", "manual.pdf")):
        rows.append({"question": "q", "answer": "a", key: value})
    agent = Agent(home=tmp_path / "home")
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    check = agent.check(tmp_path / "train.jsonl", samples=True)
    assert (check.problems, [each.images for each in check.samples]) == ([], [2, 2, 2, 2, 2, 0])
    (beside := tmp_path / "beside").mkdir()
    (beside / "a.pdf").write_bytes(data)
    (beside / "a.json").write_text('{"total": 1}')
    (sample,) = agent.check(beside, overrides={"data.question": "q"}, samples=True).samples
    assert (sample.images, sample.answer) == (2, '{"total": 1}')
