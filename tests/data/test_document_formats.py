"""HTML, Word, EPUB and PDF give the text that other libraries wrote into them."""

import io
import random
import zipfile
import zlib

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from reportlab import platypus
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas

from tests.data.test_tables import save_ods, save_xlsx
from uzaleat.data import Source, read_through
from uzaleat.data.readers import formats, pdf, rows
from uzaleat.errors import UzaleatError

TEXT = "Tea\n\nMilk & sugar <b> in Łódź.\n\n- one\n- two\n\n1. first\n2. second\n\n"
TEXT += "Name | Age\nAnn | 3\n\nThe end\nof it.\n"
BODY = """<h1>Tea</h1><p>Milk &amp;
  <i>sugar</i>&nbsp;&lt;b&gt; in &#321;ó&shy;dź.</p><!-- no --><ul><li>one</li><li><p>two</p></li></ul>
<ol><li>first</li><li>second</li></ol>
<table><tr><th>Name</th><th>Age</th></tr> <tr><td><p>Ann</p></td> <td>3</td></tr></table><p>The end<br/>of it.</p>"""
CHROME = "<script>a < b</script><style>p {}</style><nav>Home</nav><p hidden>no</p><div role='navigation'>Up</div>"
LAUGHS = "<!DOCTYPE a [<!ENTITY e0 'ha'>" + "".join(f"<!ENTITY e{n + 1} '{f'&e{n};' * 10}'>" for n in range(9)) + "]>"


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def word(*extra):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "A running header"
    document.add_heading("Tea")
    document.add_paragraph("Milk & ").add_run("sugar <b> in Łódź. ").bold = True
    document.add_paragraph(" ")
    for style, items in {"List Bullet": ["one", "two"], "List Number": ["first", "second"]}.items():
        for item in items:
            document.add_paragraph(item, style)
    for cell, text in zip(document.add_table(2, 2)._cells, ["Name", "Age", "Ann", "3"], strict=True):
        cell.text = text
    last = document.add_paragraph("The end\nof it.")._p
    for xml in extra:
        last.addnext(last := parse_xml(f"<w:p {nsdecls('w', 'm')}>{xml}</w:p>"))
    document.save(file := io.BytesIO())
    return file.getvalue()


def epub(pages, **more):
    """`pages` are in reading order, and the manifest and the archive list them in the opposite one."""
    items = "".join(
        f'<item id="{name}" href="text/{name}%20page.xhtml" media-type="application/xhtml+xml" properties="{name}"/>'
        for name in reversed(pages)
    )
    spine = "".join(f'<itemref idref="{name}"/>' for name in pages)
    page = '<?xml version="1.0"?><html><head><title/><script src="a.js"/></head><body>{}</body></html>'
    members = {
        "META-INF/container.xml": '<container xmlns="urn:c"><rootfile full-path="book/a.opf"/></container>',
        "book/a.opf": f'<package xmlns="urn:p"><manifest>{items}</manifest><spine>{spine}</spine></package>',
    }
    members |= {f"book/text/{name} page.xhtml": page.format(pages[name]) for name in reversed(pages)}
    return zipped(members | {f"META-INF/{name}.xml": content for name, content in more.items()})


def drawn(*pages, **options):
    """A PDF with these lines on each page; None stands for a picture."""
    registerFont(TTFont("Vera", "Vera.ttf"))
    canvas = Canvas(file := io.BytesIO(), invariant=True, **options)
    for lines in pages:
        canvas.setFont("Vera", 10)
        for number, line in enumerate(lines or ()):
            canvas.drawString(50, 700 - 12 * number, line)
        if lines is None:
            canvas.drawImage(ImageReader(Image.new("L", (8, 8))), 0, 0)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def test_every_format_gives_the_same_text(write, read):
    first, cut, rest = BODY.partition("<ol>")
    files = {
        "a.html": f"<!doctype html><title>Site</title>{CHROME}{BODY}<footer>Legal</footer>",
        "main.HTM": f"\ufeff<div>Menu</div><main>{BODY}{CHROME}</main><div>Ads</div>".replace("\n", "\r\n"),
        "layout.html": f"<table><tr><td>{BODY}</td><td></td></tr></table>",
        "a.xhtml": f"<html><head><title/></head><body><nav/>{BODY}</body></html>",
        "a.docx": word(),
        "a.epub": epub({"nav": "<p>Contents</p>", "z": first, "cover": "<img src='a.png'/>", "a": cut + rest}),
    }
    for name, content in files.items():
        records, report = read(write(name, content))
        assert (records, report.notes()) == ([TEXT], []), name


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<p>Run:<pre>\n<b>if</b> a:\n\n    <b>b</b>  &lt; c\n</pre>done", "Run:\n\nif a:\n\n    b  < c\n\ndone"),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>", "3. a\n  - b\n4. c"),
        ("<table><tr><td><td>b<td>c<tr><td>a<td><br><td>c</table>", "| b | c\na | | c"),
        ("un<b>broken</b> <i> word</i>", "unbroken word"),
        ("<div>" * 3000 + "deep", "deep"),
        (f"<?xml version='1.0'?>{LAUGHS}<main>&e9;</main>", "&e9;"),
        ("10<sup>3</sup> H<sub>2</sub>O e<sup><i>x</i>+1</sup> 2<sup>-1</sup>", "10^3 H2O e^(x+1) 2^-1"),
        ("1<sup>st</sup> Tea<sup>®</sup>", "1st Tea®"),
        ("15<sup><a href=#a>1</a></sup> 16<a href=#b><sup>2</sup></a> 17<sup>[3]</sup>", "15[1] 16[2] 17[3]"),
        ("18<a epub:type=noteref>4</a> 19<sup><a href=#c>[5]</a></sup>", "18[4] 19[5]"),
        ("<math><mfrac><mn>1</mn><msup><mn>10</mn><mn>3</mn></msup></mfrac></math>", "1/10^3"),
        ("<h2><button>Why</button></h2> <div hidden>So.</div><p hidden>no<p><button>Buy</button>", "Why\n\nSo."),
        (
            "<button aria-expanded=false aria-controls=a>How?</button><hr><p id=a style='display:none'>So.",
            "How?\n\nSo.",
        ),
        ("<h2>Tea<button>Copy</button></h2><button aria-expanded=false>Menu</button><p hidden>no", "Tea"),
    ],
    ids=range(14),
)
def test_html(write, read, markup, text):
    assert read(write("a.html", markup))[0] == [text + "\n"]


def test_the_encoding_of_a_page(write, read):
    heads = {"cp1251": "<meta charset=windows-1251>", "koi8-r": '<?xml version="1.0" encoding="koi8-r"?>', "utf-16": ""}
    for encoding, head in heads.items():
        assert read(write("a.html", f"{head}<p>Привет".encode(encoding)))[0] == ["Привет\n"]
    path = write("a.html", "<p>Привет".encode("cp1251"))
    assert read(path, encoding="cp1251")[0] == ["Привет\n"]
    for encoding in None, "ascii":
        with pytest.raises(UzaleatError, match=r"a\.html: it is not .*--encoding"):
            read(path, encoding=encoding)


def test_tracked_changes_are_accepted(write, read):
    changes = (
        "<w:del><w:r><w:delText>Old</w:delText></w:r></w:del><w:ins><w:r><w:t>New</w:t></w:r></w:ins>",
        "<w:moveFrom><w:r><w:t>Moved</w:t></w:r></w:moveFrom>",
        "<w:moveTo><w:r><w:tab/><w:t>Moved</w:t></w:r></w:moveTo>",
    )
    assert read(write("a.docx", word(*changes)))[0] == [TEXT + "\nNew\n\n\tMoved\n"]


def test_word_gives_equations_and_exponents_but_no_hidden_text(write, read):
    def run(text, style=""):
        return f"<w:r><w:rPr>{style}</w:rPr><w:t>{text}</w:t></w:r>"

    def math(kind, **parts):
        texts = {name: part if "<" in part else f"<m:r><m:t>{part}</m:t></m:r>" for name, part in parts.items()}
        return f"<m:{kind}>{''.join(f'<m:{name}>{text}</m:{name}>' for name, text in texts.items())}</m:{kind}>"

    formulas = {
        "c^2": math("sSup", e="c", sup="2"),
        "(a+b)/2": math("f", num="a+b", den="2"),
        "√(x1)": math("rad", e=math("sSub", e="x", sub="1")),
        "∫0^(n+1) (x)": math("nary", sub="0", sup="n+1", e=math("d", e="x")),
    }
    paragraphs = {text: f"<m:oMathPara><m:oMath>{xml}</m:oMath></m:oMathPara>" for text, xml in formulas.items()}
    paragraphs["10^3"] = run("10") + run("3", '<w:vertAlign w:val="superscript"/>')
    paragraphs["Shown"] = run("Secret", "<w:vanish/>") + run("Shown", '<w:vanish w:val="0"/>')
    assert read(write("a.docx", word(*paragraphs.values())))[0] == [TEXT + "".join(f"\n{x}\n" for x in paragraphs)]


@pytest.mark.parametrize(
    ("top", "bottom", "kept"),
    [
        ("Question {n}", "{square}", (True, True)),
        ("Page {n}", "7", (False, True)),
        ("{later} A Book of Foxes", "{n} / 5", (False, False)),
        ("What is {n} times {later}?", "- {later} -", (True, False)),
    ],
)
def test_only_numbers_that_follow_the_pages_leave_a_pdf(write, read, top, bottom, kept):
    pages = [[line.format(n=n, later=n + 40, square=n * n) for line in (top, "Some text", bottom)] for n in range(1, 6)]
    expected = [line for page in pages for line, stays in zip(page, (kept[0], True, kept[1]), strict=True) if stays]
    assert read(write("a.pdf", drawn(*pages)))[0][0].split() == " ".join(expected).split()


def test_a_pdf_keeps_the_hyphens_of_compounds_and_ranges(write, read):
    lines = ["A well-", "known mother-", "in-law had a long-", "term, long-term plan for the self-", "ish and selfish."]
    assert read(write("a.pdf", drawn(lines)))[0] == [
        "A well-known mother-in-law had a long-term, long-term plan for the selfish and selfish.\n"
    ]
    lines = ["Nobody had looked at it in all of the years 1990-", "1995 and after."]
    assert read(write("a.pdf", drawn(lines)))[0] == ["".join(lines) + "\n"]


def test_a_bomb_in_a_pdf_is_refused_before_it_is_opened(write, read, monkeypatch):
    monkeypatch.setattr(rows, "FREE_BYTES", 1 << 20)
    bomb = b"%PDF-1.7\n1 0 obj <</Filter /FlateDecode>> stream\n" + zlib.compress(bytes(9 << 20)) + b"\nendstream"
    with pytest.raises(UzaleatError, match="500 times its size"):
        read(write("a.pdf", bomb))


def test_a_long_document_is_cut_as_a_text_file_is(write, read, monkeypatch):
    monkeypatch.setattr(formats, "TEXT_RECORD_CHARS", 30)
    records, _ = read(write("a.html", BODY))
    assert len(records) > 1 and records == read(write("a.txt", TEXT))[0]


@pytest.mark.parametrize("alignment", [0, 4], ids=["ragged", "justified"])
def test_a_pdf_gives_its_paragraphs_without_headers_and_page_numbers(write, read, alignment):
    rng, words = random.Random(0), ["the", "quick", "brown", "foxes", "jump", "over", "lazy", "dogs", "remarkably"]
    paragraphs = [" ".join(rng.choices(words, k=rng.randint(30, 120))) + "." for _ in range(40)]

    def margins(canvas, document):
        canvas.drawString(72, 810, "A Book of Foxes")
        canvas.drawString(290, 30, f"Page {document.page}")

    style = ParagraphStyle("body", spaceAfter=8, alignment=alignment)
    story = [platypus.Paragraph(paragraph, style) for paragraph in paragraphs]
    platypus.SimpleDocTemplate(file := io.BytesIO()).build(story, margins, margins)
    (text,), _ = read(write("a.pdf", file.getvalue()))
    assert text.split() == " ".join(paragraphs).split()
    assert len(set(text.strip().split("\n\n")) & set(paragraphs)) >= 36  # one may end with its page, and a full line


def test_ligatures_hyphens_and_pictures_in_a_pdf(write, read):
    records, report = read(write("a.pdf", drawn(["A ﬁne ﬂow of charac-", "ters in Anglo-", "Saxon", "verse"], None)))
    assert records == ["A fine flow of characters in Anglo-Saxon\nverse\n"]
    assert "1 of its 2 pages are pictures" in report.notes()[0]


def test_a_pdf_needs_its_extra(write, read, monkeypatch):
    monkeypatch.setattr(pdf, "pypdfium2", None)
    with pytest.raises(UzaleatError, match=r"a\.pdf: .*`pip install pypdfium2`"):
        read(write("a.pdf", drawn(["Text"])))


def test_documents_that_cannot_be_read(write, read):
    locked = '<encryption><CipherReference URI="book/text/a%20page.xhtml"/></encryption>'
    for name, content, cause in [
        ("a.pdf", drawn(None, None), "may be a scan"),
        ("a.pdf", drawn(["Text"], encrypt="password"), "encrypted"),
        ("a.pdf", b"%PDF-1.7", "cannot be read as PDF"),
        ("a.docx", b"\xd0\xcf\x11\xe0 and more", r"old \.doc file.*encrypted"),
        ("a.docx", zipped({"a.txt": ""}), "cannot be read as a Word document"),
        ("a.epub", epub({"a": "Text"}, encryption=locked), "DRM"),
        ("a.epub", word(), "cannot be read as EPUB"),
        ("a.html", "<script>app()</script>", "holds no text"),
        ("a.html", "<div>" * 6000 + "deep", "limit of 5,000 levels"),
        ("a.html.gz", b"\x1f\x8b", "Unpack it"),
    ]:
        with pytest.raises(UzaleatError, match=f"{name}: .*{cause}"):
            read(write(name, content))


@pytest.fixture
def samples(tmp_path):
    save_xlsx(tmp_path / "s.xlsx", [["text"], ["one"]]), save_ods(tmp_path / "s.ods", [["text"], ["one"]])
    sheets = {f"a{path.suffix}": path.read_bytes() for path in tmp_path.glob("s.*")}
    return sheets | {"a.docx": word(), "a.epub": epub({"a": BODY}), "a.pdf": drawn(["Text"]), "a.html": BODY.encode()}


@pytest.mark.parametrize("name", ["a.xlsx", "a.ods", "a.docx", "a.epub"])
def test_zip_bombs_and_entities_are_refused(write, read, samples, monkeypatch, name):
    monkeypatch.setattr(rows, "FREE_BYTES", 1 << 20)
    archive = zipfile.ZipFile(io.BytesIO(samples[name]))
    members = {member: archive.read(member) for member in archive.namelist()}
    part = next(member for member in members if member.endswith(("document.xml", "sheet1.xml", "content.xml", ".opf")))
    padded = f"<!--{' ' * 100_000}-->{LAUGHS}<a>&e9;</a>"
    for xml, cause in (padded, "entities"), (padded.encode("utf-16"), "entities"), (bytes(40 << 20), "500 times"):
        with pytest.raises(UzaleatError, match=f"{name}: .*{cause}"):
            read(write(name, zipped(members | {part: xml})))


def test_a_damaged_file_gives_records_or_an_error_that_names_it(write, read, samples):
    rng = random.Random(0)
    for name, content in samples.items():
        for _ in range(12):
            at = rng.randrange(len(content))
            try:
                assert read(write(name, content[:at] + rng.randbytes(2) + content[at + rng.choice([2, 9, 9999]) :]))[0]
            except UzaleatError as error:
                assert name in str(error) and "failed" not in str(error)


def test_a_folder_of_them_is_read_within_little_memory(write, samples, tmp_path):
    for name, content in samples.items():
        write(f"all/{name}", content)
    report = read_through(Source((str(tmp_path / "all"),)), memory=64 << 20)
    assert (report.records, report.notes()) == (len(samples), [])


def test_a_document_has_no_columns(write, read, train):
    path = write("a.html", BODY * 50)
    assert read(path)[1].file_lines() == [f"{path} (html, text): 1 read, 0 skipped"]
    with pytest.raises(UzaleatError, match=r"--text-key.*no columns"):
        train(path, text_key="body")
