"""Titles above a header, and spreadsheets. The oracle is the bare table as CSV; other libraries write the files."""

import csv
import datetime
import random
import zipfile

import openpyxl
import pytest
import xlsxwriter
import xlwt
from odf import opendocument, table, text

from uzaleat.data import Source, read_through
from uzaleat.data.readers import rows as limits
from uzaleat.data.readers import sheets
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import exchange


def save_csv(path, rows, **options):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **options).writerows(rows)


def save_padded(path, rows):
    width = max(map(len, rows))
    save_csv(path, [[*row, *[""] * (width - len(row))] for row in rows], delimiter=";")


def save_xlsx(path, rows, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, content in ({"First": rows} | sheets).items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name.startswith("Hidden") else "visible"
        for row in content:
            sheet.append([None if cell == "" else cell for cell in row])
    book.save(path)
    return path


def save_xls(path, rows):
    book = xlwt.Workbook()
    sheet = book.add_sheet("First")
    for line, row in enumerate(rows):
        for column, cell in enumerate(row):
            sheet.write(line, column, cell)
    book.save(path)


def save_ods(path, rows):
    book, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="First")
    book.spreadsheet.addElement(sheet)
    for row in rows:
        sheet.addElement(line := table.TableRow())
        for value in row or [""]:
            kind = {"valuetype": "string"} if isinstance(value, str) else {"valuetype": "float", "value": value}
            line.addElement(cell := table.TableCell(**kind if value != "" else {}))
            for paragraph in str(value).splitlines():
                cell.addElement(text.P(text=paragraph))
    book.save(path)


WRITERS = {
    "a.csv": save_csv,
    "padded.csv": save_padded,
    "a.tsv": lambda path, rows: save_csv(path, rows, delimiter="\t"),
    "a.xlsx": save_xlsx,
    "a.XLSM": save_xlsx,
    "a.xls": save_xls,
    "a.ods": save_ods,
}
BODY = [['Why, "oh" why;\nwhy?', "Так надо 🙂", 1], ["Six and six", 12, 2], ["Half of one", 0.5, 3], ["Bond", "007", 4]]
RECORDS = [exchange(question, str(answer)) for question, answer, _ in BODY]
TITLES = [
    [],
    [[], []],
    [["My export"]],
    [["faq"], []],
    [[], ["", "Centred"], []],
    [["Sales, May; June, July, August"], ["by the night shift"]],
    [["Exported:", "2024-05-01"]],
    [["A report"], ["Author", "Bob"], [], ['"Draft" two\nlines']],
]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("header", [["question", "answer", "id"], ["Frage", "Antwort", "Nr"]])
def test_a_title_or_empty_rows_and_columns_change_nothing(tmp_path, read, name, header):
    keys = {} if header[0] == "question" else {"input_key": "Frage", "output_key": "Antwort"}
    for title in TITLES:
        for margin in [], ["", ""]:
            rows = [*title, header, *BODY[:2], [], *BODY[2:], ["No answer", "", 5]]
            WRITERS[name](tmp_path / name, [margin + row for row in rows])
            records, report = read(tmp_path / name, **keys)
            assert (records, report.skipped) == (RECORDS, 1), title
            if not name.endswith("sv"):
                assert report.files[0].reasons[0][0] == len(rows)


@pytest.mark.parametrize(
    "title", ["sep=;\nMy export\n", "Sales, May\n", "Exported;2024-05-01\n", "One, two, three\n;\n", "```\nFAQ\n"]
)
def test_the_header_decides_the_separator_and_lines_keep_their_numbers(write, read, title):
    records, report = read(write("a.csv", f"{title}prompt;answer\na, b, c;d\nlone;\n"))
    assert (records, report.files[0].reasons[0][0]) == ([exchange("a, b, c", "d")], title.count("\n") + 3)


@pytest.mark.parametrize(
    ("content", "key", "texts"),
    [
        ("text\nred,green\nblue,pink\n", None, ["red,green", "blue,pink"]),
        ("line\nHello, world\nYes\nNo\n", "line", ["Hello, world", "Yes", "No"]),
        ("word\ntext\nanswer\nhouse\n", "word", ["text", "answer", "house"]),
        (",line\n0,one\n1,two\n", "line", ["one", "two"]),
        (",line\na,one\nb,two\n", "line", ["one", "two"]),
        ("en,fr,\nhouse,maison,easy\ncat,chat,hard\n", "fr", ["maison", "chat"]),
        ("en,fr\ntext,question\ncat,chat\n", "fr", ["question", "chat"]),
        ("0,1\nhouse,maison\ncat,chat\n", "1", ["maison", "chat"]),
        ("My best lines\ntext\none\ntwo\n", None, ["one", "two"]),
    ],
)
def test_a_header_or_a_record_is_no_title(write, read, content, key, texts):
    assert read(write("a.csv", content), text_key=key)[0] == texts


def test_an_open_quote_is_refused_and_inches_are_text(write, read):
    rows = 'question,answer\nPeru?,Lima\nWho said so?,"The atlas\nChad?,Somewhere\nLaos?,Vientiane\n'
    for title in "", "Capitals\n\n":
        with pytest.raises(UzaleatError, match=f"quote that opens on line {3 + title.count(chr(10))} "):
            read(write("a.csv", title + rows))
        records, _ = read(write("a.tsv", f'{title}question\tanswer\nStart?\t"Once\nNail?\tIt is 3"\nColour?\tGrey\n'))
        assert records == [exchange("Start?", '"Once'), exchange("Nail?", 'It is 3"'), exchange("Colour?", "Grey")]


def test_cells_read_as_a_spreadsheet_shows_them(tmp_path, read):
    cells = [
        (12.0, "", "12"),
        (0.1 + 0.2, "", "0.3"),
        (4915112345678, "", "4915112345678"),
        (-0.000012, "", "-0.000012"),
        (True, "", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "dd/mm/yyyy hh:mm", "2024-02-01 09:30:00"),
        (datetime.time(9, 30), "hh:mm", "09:30:00"),
        (datetime.timedelta(hours=30, seconds=5), "[h]:mm:ss", "30:00:05"),
        ("one\r\ntwo", "", "one\ntwo"),
    ]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:C1", "A merged title")
        sheet.write_row(1, 0, ["text", "id"])
        for line, (value, style, _) in enumerate(cells, 2):
            sheet.write(line, 0, value, book.add_format({"num_format": style}))
        sheet.write_formula("A20", "=6*7", value=42)
        sheet.write_formula("A21", "=1/0", value="#DIV/0!")
        sheet.write("B21", 1)
    records, report = read(tmp_path / "a.xlsx")
    assert records == [*(shown for *_, shown in cells), "42"]
    assert [line for line, _ in report.files[0].reasons] == [21]


def test_each_sheet_has_its_own_header_and_none_is_lost_in_silence(tmp_path, read):
    path = save_xlsx(
        tmp_path / "a.xlsx",
        [["Written in May"]],
        Empty=[],
        Sums=[["question", "answer"], ["a", "b"], ["c", ""]],
        Hidden=[["question", "answer"], ["secret", "draft"]],
        Twice=[["text", "text"], ["x", "y"]],
        More=[["Second part"], ["Response", "Prompt"], ["e", "d"]],
    )
    records, report = read(path)
    assert records == [exchange("a", "b"), exchange("d", "e")]
    notes = report.notes()
    assert [note.rpartition(" (")[2] for note in notes] == [f"sheet {x})" for x in ("First", "Sums", "Hidden", "Twice")]
    assert notes[1].startswith(f"{path}:3: ") and "Unhide it" in notes[2]
    assert read_through(Source((str(path),))).notes() == notes


def test_workbooks_that_cannot_be_read(tmp_path, write, read):
    whole = save_xlsx(tmp_path / "whole.xlsx", [["text"], ["one"]]).read_bytes()
    for name in "a.xlsx", "a.xls", "a.xlsb", "a.ods":
        for content in b"text\none\n", whole[:-40], b"":
            with pytest.raises(UzaleatError, match=f"{name}: it cannot be read as a spreadsheet"):
                read(write(name, content))
    with xlsxwriter.Workbook(tmp_path / "far.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "text"), sheet.write("XFD1048576", "far")
    with pytest.raises(UzaleatError, match=r"far\.xlsx: .*limit"):
        read(tmp_path / "far.xlsx")


def test_a_sheet_too_large_for_the_memory_is_named(tmp_path):
    path = save_xlsx(tmp_path / "a.xlsx", [["text"], [random.Random(0).randbytes(99).hex()]])
    assert read_through(Source((str(path),)), memory=100 << 20).records == 1
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b"<a>" + b" " * (40 << 20) + b"</a>")
    with pytest.raises(UzaleatError, match=r"a\.xlsx: .*larger --memory"):
        read_through(Source((str(path),)), memory=100 << 20)
    with xlsxwriter.Workbook(tmp_path / "sparse.xlsx") as book:  # which is small, but for its empty cells
        sheet = book.add_worksheet()
        sheet.write("A1", "text"), sheet.write("Z1000000", "far")
    with pytest.raises(UzaleatError, match=r"sparse\.xlsx: .*larger --memory"):
        read_through(Source((str(tmp_path / "sparse.xlsx"),)), memory=100 << 20)


def test_a_sheet_with_no_header_is_refused_as_its_csv_is(tmp_path, read):
    rows, errors = [["Which is a metal?", "Salt", "Tin", "B"], ["Which is a gas?", "Neon", "Sand", "A"]], []
    for name in "a.csv", "a.xlsx":
        WRITERS[name](tmp_path / name, rows)
        with pytest.raises(UzaleatError, match="no header") as caught:
            read(tmp_path / name)
        errors.append(str(caught.value).replace(name, ""))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("name", WRITERS)
def test_flags_or_a_blank_row_show_the_header(tmp_path, read, name):
    body = [row[:2] for row in BODY]
    for title in [["Fragen"], ["Stand:", "Mai"], []], [["Stand", "Mai"]], [["Text"], ["Autor", "Bob"]]:
        WRITERS[name](tmp_path / name, [*title, ["Frage", "Antwort"], *body])
        assert read(tmp_path / name, input_key="frage", answer_format="{Antwort}")[0] == RECORDS, title
    WRITERS[name](tmp_path / name, [["Fragen"], ["Stand:", "Mai"], [], ["Frage", "Antwort"], *body])
    with pytest.raises(UzaleatError, match="Frage, Antwort"):
        read(tmp_path / name, text_key="absent")


@pytest.mark.parametrize("name", WRITERS)
def test_a_second_row_of_the_header_is_not_learned(tmp_path, read, name):
    for first, skipped in (["Input", "Output", "Nr"], 1), (["Input", "", "Meta"], 0):
        WRITERS[name](tmp_path / name, [first, ["Question", "Answer", "id"], *BODY])
        records, report = read(tmp_path / name)
        assert (records, report.skipped) == (RECORDS, skipped)


def test_each_row_of_a_further_sheet_with_no_header_is_counted(tmp_path, read):
    bare = [["Who wrote it?", "Ann did."], ["When was that?", "In May."]]
    _, report = read(save_xlsx(tmp_path / "a.xlsx", [["question", "answer"], *bare], Bare=bare))
    assert (report.records, report.skipped) == (2, 2) and all("has no header" in note for note in report.notes())


def test_a_long_duration_in_ods(tmp_path, read):
    book, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="First")
    book.spreadsheet.addElement(sheet)
    for kind in {"valuetype": "string", "stringvalue": "text"}, {"valuetype": "time", "timevalue": "PT30H00M05S"}:
        sheet.addElement(row := table.TableRow())
        row.addElement(table.TableCell(**kind))
    book.save(tmp_path / "a.ods")
    assert read(tmp_path / "a.ods")[0] == ["30:00:05"]


def test_a_repeated_string_is_weighed_before_the_workbook_is_loaded(tmp_path, read, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 1 << 20)
    for name, repeated in ("fair.xlsx", "short"), ("bomb.xlsx", "a" * 30_000):
        with xlsxwriter.Workbook(tmp_path / name) as book:
            book.add_worksheet().write_column(0, 0, ["text", "b" * 30_000, *[repeated] * 999])
    assert len(read(tmp_path / "fair.xlsx")[0]) == 1000
    monkeypatch.delattr(sheets, "CalamineWorkbook")
    with pytest.raises(UzaleatError, match="500 times its size"):
        read(tmp_path / "bomb.xlsx")
