"""Workbooks and text tables, as people save them."""

import datetime

import openpyxl
import pandas as pd
import pytest

from tests import tiny


def pairs(result):
    assert result.problems == []
    return [(sample.question, sample.answer) for sample in result.samples]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (datetime.date(2023, 11, 4), "dd.mm.yyyy", "04.11.2023"),
        (datetime.date(2023, 11, 4), "mm-dd-yy", "2023-11-04"),
        (datetime.time(17, 5), "h:mm AM/PM", "5:05 PM"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
        (1234.5, '_("£"* #,##0.00_)', "£1,234.50"),
        (3.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$3.50"),
        (4021, "00-000", "04-021"),
        (0.125, "0.0%", "12.5%"),
        (400123456789012, "General", "400123456789012"),
    ],
)
def test_a_cell_is_read_as_its_sheet_shows_it(tmp_path, check, value, form, shown):
    book = workbook(rows=[["question", "answer"], ["q", value]])
    book.active["B2"].number_format = form
    book.save(tmp_path / "a.xlsx")
    assert pairs(check(tmp_path)) == [("q", shown)]


def test_a_merged_cell_reaches_every_row_that_it_spans(tmp_path, check):
    (tmp_path / "a.png").write_bytes(tiny.png())
    rows = [
        ["Survey"],
        ["question", "answer", "image"],
        ["q1", "x", "a.png"],
        ["q2"],
        [],
        ["q3", "y"],
    ]
    book = workbook(rows=rows)
    for cells in ("A1:C1", "B3:B4", "C3:C5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    result = check(tmp_path)
    assert pairs(result) == [("q1", "x"), ("q2", "x"), ("q3", "y")]
    assert [sample.images for sample in result.samples] == [1, 1, 0]


def test_sheets_that_are_named_for_splits(tmp_path, check):
    book = workbook(
        Validation=[["answer", "question"], ["z", "held"]],
        Training=[["question", "answer"], ["q1", "x"], ["q2", ""]],
        Notes=[["Ask Kim"]],
    )
    book.save(tmp_path / "a.xlsx")
    result = check(tmp_path)
    assert (result.rows, result.test_rows) == (1, 1)
    assert "a.xlsx row 3 of sheet Training: no answer" in result.problems[0]
    assert "other sheets, such as 'Notes'" in str(result.warnings)


def test_a_formulas_error_spoils_a_row_only_in_a_column_that_is_read(tmp_path, check):
    rows = [["question", "answer", "ratio"], ["q1", "x", "#DIV/0!"], ["q2", "#N/A", 1]]
    workbook(rows=rows).save(tmp_path / "a.xlsx")
    result = check(tmp_path)
    assert result.rows == 1 and "row 3: formula error: #N/A in 'answer'" in result.problems[0]
    assert "#DIV/0!" in result.warnings[0]


@pytest.mark.parametrize(
    ("lines", "questions"),
    [
        (['"Top marks\tx', "Plain\ty", 'A 9"\tz'], ['"Top marks', "Plain", 'A 9"']),
        (['"Top" marks\tx', "Plain\ty"], ['"Top" marks', "Plain"]),
        (['"Two\nlines"\tx', '"A ""b"""\ty'], ["Two\nlines", 'A "b"']),
    ],
)
def test_tsv_with_and_without_quoting(tmp_path, check, lines, questions):
    (tmp_path / "a.tsv").write_text("\n".join(["text\tlabel", *lines]))
    assert [question for question, _ in pairs(check(tmp_path))] == questions


@pytest.mark.parametrize("options", [{}, {"index_label": False}, {"index_label": "Unnamed: 0"}])
def test_pandas_index_is_neither_a_header_nor_an_answer(tmp_path, follow, options):
    frame = pd.DataFrame({"Frage": ["Wer war es?", "Wo war es?"], "Antwort": ["Kim", "Ulm"]})
    frame.to_csv(tmp_path / "a.csv", **options)
    samples = follow(tmp_path / "a.csv", "no question")["samples"]
    assert [[sample["question"], sample["answer"]] for sample in samples] == frame.values.tolist()


def test_rows_above_the_header_are_refused_or_reported(tmp_path, check):
    (file := tmp_path / "a.csv").write_text("Title\nLost card,block\ntext,label\nNew PIN,pin\n")
    (problem,) = check(file).problems
    assert "row 2: data above the header: this row holds 'Lost card', 'block'" in problem
    file.write_text("Title\nExported,May\n\ntext,label\nNew PIN,pin\n")
    result = check(file)
    assert result.problems == [] and "row 2 ('Exported', 'May')" in result.warnings[0]


def test_a_row_that_is_taken_for_the_header_gives_one_message(tmp_path, check):
    (file := tmp_path / "a.csv").write_text("Nice,praise\nHow so,question\nBroke,complaint\n")
    (problem,) = check(file).problems
    assert "row 1: data above the header" in problem and "--set" not in problem
