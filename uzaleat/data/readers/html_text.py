"""HTML as running text, with no markup, scripts or navigation. Word and EPUB documents come here as HTML too."""

import itertools
import re
from collections.abc import Iterator

from selectolax.lexbor import LexborHTMLParser, LexborNode

from uzaleat.data.readers.rows import ENCODING_ADVICE, BadFileError, check_is_text, check_room

COST_OF_BYTE, COST_OF_TAG = 6, 400  # in memory, of the parsed tree
MAX_OPEN_TAGS = 5000  # the parser's time grows with the square of their number
MAX_LIST_DEPTH = 8  # that indentation shows

_UNREAD = (
    "script, style, template, noscript, nav, svg, iframe, object, audio, video, canvas, dialog, select, "
    "textarea, rt, rp, annotation, body > footer, a.headerlink, a.footnote-back, "
    "[role=navigation], [role=banner], [role=contentinfo], [role=search], [role=doc-pagebreak], [role=doc-backlink]"
)
_CLOSED = "button, [hidden]:not([hidden=until-found]), [style*='display:none'], [style*='display: none']"
_HEADINGS = "h1", "h2", "h3", "h4", "h5", "h6", "dt", "summary"
_MATH_SIGNS = {"msup": (None, "^"), "msubsup": (None, "", "^"), "mfrac": ("", "/")}  # before each part, in MathML
_ONE_TERM = re.compile(r"[-+−]?(?:[\d.,]+|[^\W\d]+|.)(?:\[\w+\])?|\([^()]*\)|")
_RAISED_TEXT = re.compile(r"st|nd|rd|th|er|re|[èe]?me|TM|SM|[^\w+−-]*|\[.*\]")  # is no exponent
_TAGS_BY_BREAK = {  # the line ends that stand before and after an element
    1: "li dt dd tr caption summary legend",
    2: "p div h1 h2 h3 h4 h5 h6 ul ol dl pre table blockquote hr figure figcaption address details fieldset form "
    "main article section aside header footer center",
}
_BREAKS = {tag: count for count, tags in _TAGS_BY_BREAK.items() for tag in tags.split()}
_NESTING = re.compile(rb"(?i)<(/?)(?:div|span|ul|ol|dl|section|article|blockquote|table|center|b|i|em|strong|sup)[\s>]")
_SPACES = re.compile(r"[ \t\n\r\f]+")
_INVISIBLE = str.maketrans({"\xa0": " ", "\xad": None, "\ufeff": None})  # the second is a soft hyphen
# In XHTML any element may close itself. To an HTML parser, <title/> would take in the rest of the page.
_SELF_CLOSED = re.compile(rb"<(?!br\b)([a-zA-Z][\w:-]*+)([^<>]*+)(?<=/)>")
_XML_DECLARATION = re.compile(rb"""<\?xml\s(?:[^>]*encoding=["']([\w-]+))?""")


def html_text(markup: bytes, encoding: str | None = None, is_xml: bool = False) -> str:
    """With no `encoding`, it is the one that the page declares, or else UTF-8."""
    check_room(COST_OF_BYTE * len(markup) + COST_OF_TAG * markup.count(b"<"))
    if declaration := _XML_DECLARATION.match(markup):
        encoding, is_xml = encoding or (declaration[1] or b"").decode(), True
    try:
        markup = markup.decode(encoding).removeprefix("\ufeff").encode() if encoding else markup
    except UnicodeError as error:
        raise BadFileError(f"it is not {str(encoding).upper()} text. {ENCODING_ADVICE}") from error
    if is_xml:
        markup = _SELF_CLOSED.sub(lambda tag: b"<%b%b></%b>" % (tag[1], tag[2][:-1], tag[1]), markup)
    depths = itertools.accumulate(-1 if tag[1] else 1 for tag in _NESTING.finditer(markup))
    if max(depths, default=0) > MAX_OPEN_TAGS:
        raise BadFileError(f"its tags nest deeper than the limit of {MAX_OPEN_TAGS:,} levels. Save it as text.")
    page = LexborHTMLParser(markup, encoding=not encoding)
    check_is_text(page.raw_html[: 1 << 16].decode("latin-1"))
    layout, unread = _Layout(), {node.mem_id for node in page.css(_UNREAD)}
    unread |= {node.mem_id for node in page.css(_CLOSED)} - {node.mem_id for node in _accordions(page)}
    mains = [node for node in page.css("main, [role=main]") if node.mem_id not in unread]
    if root := mains[0] if len(mains) == 1 else page.body:
        for node, is_start in _walk(root, unread):
            (layout.start if is_start else layout.end)(node)
    text = layout.text()
    if "\ufffd" in text and "\ufffd".encode() not in markup:
        raise BadFileError(f"it is not in the encoding that it declares, or else in UTF-8. {ENCODING_ADVICE}")
    return text


def marks_of_term(sign: str, text: str) -> tuple[str, str]:
    """What stands before and after a part of a formula, such as an exponent, when it is written in one line."""
    return (sign, "") if _ONE_TERM.fullmatch(text) else (f"{sign}(", ")")


def _marks(node: LexborNode) -> tuple[str, str]:
    """What keeps an exponent, a footnote's mark or a part of a fraction from joining the number before it."""
    parent = node.parent or node
    if node.tag == "a" and (_is_note_link(node) or "sup" in (parent.tag, node.child and node.child.tag)):
        return ("[", "]") if node.text(strip=True).isalnum() else ("", "")
    if node.tag == "sup":
        text, link = node.text(strip=True), node.css_first("a")
        is_mark = parent.tag == "a" or (link and link.text(strip=True) == text)
        return ("", "") if is_mark or _RAISED_TEXT.fullmatch(text) else marks_of_term("^", text)
    for sign, part in zip(_MATH_SIGNS.get(parent.tag or "", ()), parent.iter(), strict=False):
        if sign is not None and part.mem_id == node.mem_id:
            return (f"{sign}√(", ")") if node.tag == "msqrt" else marks_of_term(sign, node.text(strip=True))
    return ("√(", ")") if node.tag == "msqrt" else ("", "")


def _is_note_link(link: LexborNode) -> bool:
    return any("noteref" in (link.attributes.get(name) or "") for name in ("role", "epub:type"))


def _accordions(page: LexborHTMLParser) -> Iterator[LexborNode]:
    """The buttons that are headings or questions, and the panels that they open."""
    controlled: set[str] = set()
    for button in page.css("button"):
        text, parent, attributes = button.text(strip=True), button.parent or button, button.attributes
        is_heading = parent.tag in _HEADINGS and parent.text(strip=True) == text
        is_question = "aria-expanded" in attributes and text.endswith(("?", "？"))
        is_marked = "accordion" in (attributes.get("class") or "") or button.css_first(", ".join(_HEADINGS))
        if is_heading or is_question or is_marked:
            controlled.update((attributes.get("aria-controls") or "").split())
            panel = (parent if is_heading else button).next
            while panel and not panel.is_element_node:
                panel = panel.next
            yield from (button, panel) if panel and panel.tag != "button" else (button,)
    yield from (node for node in page.css("[id]") if node.id in controlled)


def _walk(root: LexborNode, unread: set[int]) -> Iterator[tuple[LexborNode, bool]]:
    """Each node as it starts and as it ends. Pages nest too deeply for recursion."""
    stack = [(root, True)]
    while stack:
        yield (event := stack.pop())
        node, is_start = event
        if is_start and node.is_element_node:
            stack.append((node, False))
            stack += reversed([(child, True) for child in node.iter(include_text=True) if child.mem_id not in unread])


class _Layout:
    """Paragraphs with a blank line between, list items after `- ` or their number, and ` | ` between cells."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._breaks, self._prefix, self._space = 0, "", ""  # owed to the next text, if any comes
        self._lists: list[int | None] = []  # the next number of each open list; None for bullets
        self._cells: list[int] = []  # so far, in each open row; -1 in a row that only lays out the page
        self._closings: list[str] = []  # the mark that follows each open element
        self._preformatted = 0

    def text(self) -> str:
        return "".join(self._pieces)

    def start(self, node: LexborNode) -> None:
        if node.is_text_node:
            self._write((node.text_content or "").translate(_INVISIBLE))
            return
        self._break(tag := node.tag or "")
        opening, closing = _marks(node)
        self._closings.append(closing)
        if opening:
            self._write(opening)
        if tag == "br" and self._in_cell_row():
            self._space = self._space or " "
        elif tag == "br":
            self._breaks = self._breaks + 1 if self._preformatted else min(self._breaks + 1, 2)
        elif tag == "pre":
            self._preformatted += 1
        elif tag in ("ul", "ol"):
            first = node.attributes.get("start") or ""
            self._lists.append(None if tag == "ul" else int(first) if first.isdecimal() and len(first) < 10 else 1)
        elif tag == "li" and self._lists:
            number, indent = self._lists[-1], "  " * min(len(self._lists) - 1, MAX_LIST_DEPTH)
            self._prefix = indent + ("- " if number is None else f"{number}. ")
            self._lists[-1] = None if number is None else number + 1
        elif tag == "tr":
            self._cells.append(-1 if node.css_first("table, pre, h1, h2") else 0)
        elif tag in ("td", "th") and self._in_cell_row():
            if self._cells[-1] and (self._breaks or not self._pieces):  # the cells before it were empty
                self._prefix += "| "
            elif self._cells[-1]:
                self._space = (self._space.rstrip() or "") + " | "
            self._cells[-1] += 1
        elif tag in ("td", "th"):
            self._break("p")

    def end(self, node: LexborNode) -> None:
        if closing := self._closings.pop():
            self._write(closing)
        if (tag := node.tag or "") == "pre":
            self._preformatted -= 1
        elif tag in ("ul", "ol"):
            self._lists.pop()
        elif tag == "tr":
            self._cells.pop()
        if tag in ("li", "tr"):
            self._prefix = ""
        self._break(tag)

    def _in_cell_row(self) -> bool:
        return bool(self._cells) and self._cells[-1] >= 0

    def _break(self, tag: str) -> None:
        if tag in _BREAKS and self._in_cell_row():
            self._space = self._space or " "
        elif tag in _BREAKS:
            self._breaks = max(self._breaks, 1 if self._lists else _BREAKS[tag])

    def _write(self, text: str) -> None:
        if self._preformatted:
            shown = (text := text.lstrip(" ") if self._prefix else text).rstrip("\n")
        else:
            text = _SPACES.sub(" ", text)
            shown, self._space = text.strip(" "), self._space or " " * text.startswith(" ")
        if shown:
            gap = "\n" * self._breaks or self._space
            self._pieces.append(gap * bool(self._pieces) + self._prefix + shown)
            self._breaks, self._prefix, self._space = 0, "", " " * (not self._preformatted and text.endswith(" "))
        if self._preformatted:
            self._breaks += len(text) - len(shown)
