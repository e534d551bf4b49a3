import pytest

from uzaleat.engine.trace import Trace
from uzaleat.errors import UzaleatError
from uzaleat.gutr import GutrError, limits, read_source

MISMATCH = """\
fn block(x) {
\treturn x + "a";
}
fn forward(tokens) {
    return block(1);
}
"""


def error_of(action, *arguments):
    with pytest.raises(GutrError) as caught:
        action(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("saved", [MISMATCH, "\ufeff" + MISMATCH.replace("\n", "\r\n"), MISMATCH.replace("\n", "\r")])
def test_an_error_shows_the_place_the_line_and_the_calls(saved, run, tokens):
    assert error_of(run(saved).forward, tokens).splitlines()[1:] == [
        '  2 |     return x + "a";',
        "    |              ^",
        "  in block, called at test.gutr:5:12",
        "  in forward",
    ]
    assert error_of(run(saved).forward, tokens).startswith("test.gutr:2:11: ")


def test_a_tensor_remembers_where_it_was_made(run, tokens):
    source = 'fn f(x) { return x * 2; }\nfn forward(t) { return f(embedding(param("e", [V, V]), t)); }'
    origin = run(source).forward(tokens).logits.node.origin
    assert str(origin) == "test.gutr:1:20"
    assert origin.explain("too late").splitlines() == [
        "test.gutr:1:20: too late",
        "  1 | fn f(x) { return x * 2; }",
        "    |                    ^",
        "  in f, called at test.gutr:2:24",
        "  in forward",
    ]


def test_the_mark_allows_for_wide_characters(run):
    assert error_of(run, "隠れ = 層 + 1;").endswith("  1 | 隠れ = 層 + 1;\n    |        ^^")


def test_a_long_chain_and_a_long_line_are_cut(run):
    message = error_of(run, "fn f() { f(); }" + " " * 5000 + "f();")
    assert "  ... 192 more calls ..." in message
    assert len(message) < 1000


def test_an_error_holds_no_control_characters(run):
    assert "\x1b" not in error_of(run, 'require(false, "\x1b[2J");')
    assert "unexpected character U+001B" in error_of(run, "\x1b")


@pytest.mark.parametrize(("source", "column"), [("/* open", 1), ("x = 1 /* open", 7), ("x = 1; /* a */ /* open", 16)])
def test_an_open_comment(source, column, run):
    assert error_of(run, source).startswith(f"test.gutr:1:{column}: this comment is never closed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_from_any_editor(encoding, tmp_path):
    path = tmp_path / "model.gutr"
    path.write_bytes("// модель\r\nx = 1;\r\n".encode(encoding))
    assert read_source(path) == "// модель\nx = 1;\n"


def test_a_file_that_cannot_be_read(tmp_path):
    (tmp_path / "latin.gutr").write_bytes(b"x = 1;\n// caf\xe9\n")
    (tmp_path / "large.gutr").write_bytes(b" " * (4 * limits.SOURCE_CHARACTERS + 1))
    causes = {"absent.gutr": "No such file", "": "directory", "latin.gutr": ":2: .*UTF-8", "large.gutr": "too large"}
    for name, cause in causes.items():
        with pytest.raises(UzaleatError, match=cause):
            read_source(tmp_path / name)


def test_a_tensor_that_escapes_from_a_scan_is_refused(run):
    source = """fn step(h, x) { set_global("kept", h); return [h + x, h]; }
fn forward(tokens) { return scan(step, zeros([V]), embedding(param("table", [V, V]), tokens)) + kept; }"""
    with pytest.raises(UzaleatError, match=r"test.gutr:2:29: a tensor within this scan's step"):
        Trace(run(source).forward, 16)
