"""A file gives the same records however an editor, a spreadsheet or a packer saved it."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from pathlib import Path

import datasets
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from dscc.runtime.data.reading import json_rows, records
from dscc.runtime.data.reading.row_limit import ROW_LIMIT
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.text_file import read_pieces


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(spelling, **options):
    """Rows as dicts, and prose as its text."""
    return [getattr(x, "values", None) or x.text for x in records.find(spelling, **options).records()]


SHEET = 'text,label\n"Say, ""hi""; now",1\n"café\ntwo lines",0\nNA,1\n007,0\n'
ROWS = [
    {"text": 'Say, "hi"; now', "label": 1},
    {"text": "café\ntwo lines", "label": 0},
    {"text": "NA", "label": 1},
    {"text": "007", "label": 0},
]


def separated(by):
    return SHEET.replace(",l", f"{by}l").replace(",1", f"{by}1").replace(",0", f"{by}0")


def with_empty_column(text):
    return text.replace("label\n", "label,\n").replace("1\n", "1,\n").replace("0\n", "0,\n")


SHEETS = {
    "plain": SHEET,
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "a space after each comma": separated(", "),
    "windows": ("\ufeff" + SHEET).replace("\n", "\r\n"),
    "old mac": SHEET.replace("\n", "\r"),
    "unicode text": separated("\t").encode("utf-16"),
    "no last line end": SHEET.rstrip(),
    "empty rows": "\n" + SHEET.replace("NA", ",\n\n   \nNA") + ",\n,\n\n",
    "an empty column": with_empty_column(SHEET),
    "a title": "Reviews,\n,\n" + SHEET,
    "a title with a comma": "Reviews, by date;\n" + separated(";"),
    "details of the export": "Exported,2020-12-21\nSource,shop\n,\n" + SHEET,
    "comments": "# Exported: 2020-12-21, at noon\n# Source: shop\n" + SHEET,
    "a line for the separator": "sep=;\n" + separated(";"),
    "spaces after the names": SHEET.replace("text,label", "text ,label "),
    "quoted names": SHEET.replace("text,label", '"text","label"'),
    "numbers with a point": SHEET.replace(",1", ",1.0"),
    "a row of units": SHEET.replace("label\n", "label\n,-\n"),
    "two files joined": SHEET.replace("NA", "text,label\nNA"),
}


@pytest.mark.parametrize("content", SHEETS.values(), ids=SHEETS)
def test_a_spreadsheet_reads_the_same_however_it_was_saved(content):
    for name in ("a.csv", "My files [2]/A.TSV", "a.txt"):
        assert repr(read(write(name, content))) == repr(ROWS), name


def test_what_is_above_a_header_is_named():
    (note,) = records.find(write("a.csv", SHEETS["a title"])).notes
    assert "line 3" in note and "'Reviews'" in note
    assert records.find(write("a.csv", SHEETS["a line for the separator"])).notes == ()


TURNS = [{"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('text\nWell, yes; no\n"two\nlines"\ntext\n', [{"text": x} for x in ("Well, yes; no", "two\nlines", "text")]),
        ("My poems\n\nText\nroses, red\n", [{"Text": "roses, red"}]),
        ("sentence\nyes, no\nmaybe\n", [{"sentence": "yes, no"}, {"sentence": "maybe"}]),
        ("question,answer\ntext,b\n", [{"question": "text", "answer": "b"}]),
        ("instruction,input,output\n a ,,42\n", [{"instruction": " a ", "input": None, "output": "42"}]),
        ("Asked,,Given\ninstruction,input,output\na,b,c\n", [{"instruction": "a", "input": "b", "output": "c"}]),
        (",text\n0,a\n", [{"column 1": "0", "text": "a"}]),
        (
            'text\tlabel\n"Hi" he said\tgood\n"a\tFALSE\n',
            [{"text": '"Hi" he said', "label": "good"}, {"text": '"a', "label": False}],
        ),
        (f'messages;input_ids\n{TURNS};"[1, 2]"\n', [{"messages": TURNS, "input_ids": [1, 2]}]),
        (f"prompt;completion\n{json.dumps(TURNS)};[{{}}]\n", [{"prompt": json.dumps(TURNS), "completion": "[{}]"}]),
        ("text\n" + "a" * 200_000, [{"text": "a" * 200_000}]),
    ],
    ids=lambda value: repr(value)[:30] if isinstance(value, str) else "",
)
def test_cells_stay_what_they_were(content, rows):
    assert repr(read(write("a.csv", content))) == repr(rows)


@pytest.mark.parametrize("text", ["床前明月光,疑是地上霜\n举头望明月,低头思故乡\n", "First, input\nThen, more\n"])
def test_prose_with_a_comma_in_each_line_is_no_table(text):
    assert read(write("a.txt", text)) == [text]


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}


@pytest.mark.parametrize("packer", PACKERS)
def test_a_packed_file_is_read_to_its_end_and_a_cut_one_is_refused(packer):
    for suffix, text in (("jsonl", LINES), ("JSON", json.dumps(ROWS)), ("Csv", SHEET)):
        halves = text.encode()[:20], text.encode()[20:]
        packed = b"".join(map(PACKERS[packer], halves))
        assert read(write(f"a.{suffix}.{packer}", packed)) == ROWS
        assert read(write(f"a.{suffix}.{packer.upper()}", packed)) == ROWS
        for damaged in (packed[:-9], text.encode()):
            with pytest.raises(DsccError, match="cannot read the data file"):
                read(write(f"a.{suffix}.{packer}", damaged))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nyes, no,1\n", "line 2 of a.csv has 3 cells, and the header names 2"),
        ("a.csv", "id,text\n1,one\nmore\n", "line 3 of a.csv has 1 cell,"),
        ("a.csv", 'text,label\na,1\n"open,0\nb,1\n', "line 3 of a.csv has a quote that is not closed"),
        ("a.csv", "text,text\na,b\n", "two columns named text"),
        ("a.csv", "It was a dark night.\nIt rained a lot.\n", "has no header"),
        ("a.csv", SHEET + "Total,2\n", "line 7 of a.csv is a row of totals"),
        ("a.csv", f"```csv\n{SHEET}```\n", "code fence"),
        ("a.csv", SHEET.encode("cp1252"), "byte 0xe9 on line 3"),
        ("a.xlsx", b"PK\3\4", "save its sheet as CSV"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3 of a.json is not JSON"),
        ("a.json", '[\n{"text": "a"},\n]', "line 3 of a.json is not JSON"),
        ("a.json", '[\n{"text": "a"}', "line 2 of a.json is not JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2 of a.json is not JSON"),
        ("a.json", "[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_could_be_misread_is_refused(name, content, message):
    with pytest.raises(DsccError, match=message):
        read(write(name, content))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=4), VALUES, st.sampled_from([None, 1]), st.integers(1, 40))
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_a_list_is_parsed_alike_wherever_its_pieces_end(monkeypatch, rows, other, indent, size):
    monkeypatch.setattr(json_rows, "read_pieces", lambda path, kind: read_pieces(path, kind, size=size))
    for field, whole in ((None, rows), ("data", {"before": other, "data": rows, "after": other})):
        file = Path(write("a.json", json.dumps(whole, indent=indent)))
        assert [row for _, row in json_rows.json_rows(file, field, ROW_LIMIT)] == rows


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_json_list_takes_the_memory_of_a_row():
    source = records.find(write("a.json", json.dumps([{"text": "word " * 400}] * 5000)))
    counts = []
    assert peak_of(lambda: counts.append(sum(1 for _ in source.records()))) < 10**6
    assert counts == [5000]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "lines.csv", "a.parquet"])
def test_a_huge_row_is_refused_unless_a_run_has_trained_on_it(name, monkeypatch):
    monkeypatch.setattr(records, "ROW_LIMIT", 100_000)
    huge = ("word\n" if name == "lines.csv" else "word ") * 10**6
    rows = [{"text": "a"}, {"text": huge}]
    if name == "a.parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        forms = {".jsonl": "\n".join(map(json.dumps, rows)), ".json": json.dumps(rows), ".csv": f'text\na\n"{huge}"'}
        write(name, forms[Path(name).suffix])
    source = records.find(name)

    def refused():
        with pytest.raises(DsccError, match=r"(line|row) [23] of .* larger than the limit of 100,000"):
            list(source.records())

    assert peak_of(refused) < len(huge) / 2
    assert read(name, resumed=True) == rows


def call(**arguments):
    return {"messages": [{"role": "user"}, {"role": "assistant", "tool_calls": [{"arguments": arguments}]}]}


def test_a_table_adds_no_null_keys_to_nested_objects():
    rows = [call(road="x") | {"note": None}, call(sea=[1, None]) | {"note": "a"}]
    table = pyarrow.Table.from_pylist(rows)
    parquet.write_table(table, "a [1].PARQUET"), feather.write_feather(table, "a.Arrow")
    datasets.Dataset(table).save_to_disk("saved [1]")
    write("no suffix", Path("a [1].PARQUET").read_bytes())
    for name in ("a [1].PARQUET", "a.Arrow", "saved [1]", "no suffix"):
        assert read(name) == rows, name


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets stores no JSON")
def test_a_null_that_was_written_stays():
    rows = [{"calls": [{"arguments": {"road": None}}]}]
    features = datasets.Features({"calls": datasets.List({"arguments": datasets.Json()})})
    datasets.Dataset.from_list(rows, features).to_parquet("a.parquet")
    assert read("a.parquet") == read(write("a.jsonl", json.dumps(rows[0]))) == rows
