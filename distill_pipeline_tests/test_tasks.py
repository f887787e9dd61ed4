import csv
import datetime
import json
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from distill_pipeline.core.settings import load_settings
from distill_pipeline.core.tables import read_tables
from distill_pipeline.errors import PipelineError
from distill_pipeline.tasks import load_tasks

EXPECTED = [("007", "Café, or tea?", "1.10"), ("8", "When?", "2024-01-01")]
CSV = 'id,prompt,expected\n007,"Café, or tea?",1.10\n8,When?,2024-01-01\n'
OBJECTS = [dict(zip(("id", "prompt", "expected"), row, strict=True)) for row in EXPECTED]


def read(name, data=None):
    if data is not None:
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return [(task.id, task.prompt, task.expected) for task in load_tasks(load_settings({"tasks": name}))]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.txt", CSV.encode("utf-16")),
        ("a.CSV", "My tasks, 2027\n\n ID ;Prompt;EXPECTED;\n007;Café, or tea?;1.10;\n;;;\n8;When?;2024-01-01;"),
        ("a.tsv", "expected\tid\tprompt\n1.10\t007\tCafé, or tea?\n\n2024-01-01\t8\tWhen?"),
        ("a.csv", 'id,prompt,expected\n007,"Café, or tea?",1.10\n\ufeff"id","prompt","expected"\n8,When?,2024-01-01'),
        ("a.csv", 'id,prompt,expected\r\n007,"Café, or tea?",1.10\ufeffid,prompt,expected\r\n8,When?,2024-01-01'),
        ("a.csv", 'id,prompt,expected\n007,"Café, or tea?",1.10\nExpected, ID ,Prompt,\n2024-01-01,8,When?'),
        ("a.json", json.dumps({"tasks": OBJECTS}, indent=1)),
        (
            "a.jsonl",
            '{"id": "007", "prompt": "Café, or tea?", "expected": 1.10}\n\n'
            '{"ID": 8, "prompt": "When?", "expected": "2024-01-01"}',
        ),
    ],
)
def test_encodings_and_dialects_give_same_tasks(name, data):
    assert read(name, data) == EXPECTED


def test_workbook_and_parquet_are_read():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet("Tasks")
    for row in (["Title"], [], ["id", "prompt", "expected"], EXPECTED[0], [8, "When?", datetime.date(2024, 1, 1)]):
        sheet.append(row)
    workbook.save("a.xlsx")
    pl.DataFrame(OBJECTS).write_parquet("a.parquet")
    assert read("a.xlsx") == read("a.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,prompt\n1,a\n2,b\n1,c", "'1' is used twice: a.csv, row 2 and a.csv, row 4"),
        ("a.csv", "id,question\n1,a", "needs a header with the columns prompt. Found: id, question"),
        ("a.csv", "id,prompt,expected\n1,Add 1, 2,3", "row 2: more cells than the header"),
        ("a.csv", 'id,prompt\n1,"open\n2,b', "line 2: a quote is not closed"),
        ("a.tsv", 'id\tprompt\n1\t"Go on\n2\tb\n3\tCut 5"', "line 2: a quote opens here and closes on line 4"),
        ("a.csv", "id,prompt\n1,a\nid,prompt,notes\n2,b,c", "row 3: a second header"),
        ("a.csv", "prompt,expected\na,1\nprompt;expected\nb;2", "row 3: a second header"),
        ("a.csv", "id,prompt\n,a", "row 2: the id is empty"),
        ("a.jsonl", '{"id": 1, "prompt": "a"}\n{"id": }', "line 2: not JSON"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_errors_name_the_row_and_the_cause(name, data, message):
    with pytest.raises(PipelineError, match=message):
        read(name, data)


def test_header_is_found_below_titles_and_group_labels():
    Path("a.csv").write_text("Table 1;;\n;;\nNames;;Values\nGene;Trait;P\nA;b;0,5\nC;d;0,1")
    assert read_tables(Path("a.csv"))[0].columns == ["Gene", "Trait", "P"]


@pytest.mark.parametrize(
    "rows",
    [
        [("1", '"Go on', "x"), ("2", "b", '5"')],
        [("1", '"Go on', "x"), ("2", 'Cut 5"', "y"), ("3", 'Say "hi" now', "z")],
        [("1", '"Go on', 'x"'), ("2", "b", "y")],
        [("1", '"Go on', "x"), ("2", "b", "y")],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(rows):
    assert read("a.tsv", "\n".join(map("\t".join, [("id", "prompt", "expected"), *rows]))) == rows


def test_quoted_tsv_cell_keeps_indentation():
    assert read("a.tsv", 'id\tprompt\n1\t"Run:\nif a:\n\tb"') == [("1", "Run:\nif a:\n\tb", "")]


def test_concatenated_single_column_exports_are_read():
    data = "prompt\r\nfirst\r\n".encode("utf-8-sig") + "Prompt\r\nThe prompt, again\r\n".encode("utf-8-sig")
    assert [task[1] for task in read("a.csv", data)] == ["first", "The prompt, again"]


def test_pmc_id_list_is_read():
    assert [task[0] for task in read("ids.txt", "PMC1\n\npmc2\n")] == ["PMC1", "PMC2"]


@given(
    cells=st.lists(st.text('ab é疾,;\t|"\n\u2028', min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example(cells=["x\n;\tx"], separator="\t", encoding="utf-8")
def test_any_cell_round_trips_or_is_refused_as_ambiguous(cells, separator, encoding):
    with Path("a.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["id", "prompt"], *enumerate(cells)])
    try:
        assert read_tables(Path("a.csv"), ["prompt"])[0].get_column(1) == cells
    except PipelineError as error:  # in TSV, such a cell can also be whole rows between two literal quotes
        assert "would join whole rows" in str(error)
        assert separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells)


def test_task_columns_map_names_and_ids_are_derived(monkeypatch):
    monkeypatch.setenv("DISTILL_TASK_COLUMNS", '{"prompt": "question", "expected": "answer"}')
    first = read("a.csv", "Question,Answer\nOne?,1\nTwo?,2\nOne?,1")
    assert [task[1:] for task in first] == [("One?", "1"), ("Two?", "2"), ("One?", "1")]
    assert len({task[0] for task in first}) == 3
    assert read("a.jsonl", '{"question": "Two?", "answer": 2}') == [first[1]]
    assert read("b.csv", CSV) == EXPECTED
    with pytest.raises(PipelineError, match="has no column 'answer'"):
        read("a.csv", "question,solution\nOne?,1")
