"""Rewrites a Word document for mammoth, which would read its hidden text and drop its equations."""

import io
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from uzaleat.data.readers.html_text import marks_of_term

_SIGNS = {"sup": "^", "sub": "", "lim": "", "num": "", "den": "/", "deg": ""}  # before these parts of an equation
_SEPARATORS = {"m": "; ", "mr": ", ", "eqArr": "; ", "func": " ", "oMathPara": " "}  # between the parts of these


def as_shown(file: IO[bytes]) -> IO[bytes]:
    """The document's XML, with no hidden text, and each equation as a line of text."""
    with ZipFile(file) as document, ZipFile(shown := io.BytesIO(), "w") as copy:
        for name in dict.fromkeys(document.namelist()):
            if name.lower().endswith((".xml", ".rels")):
                xml = document.read(name)
                copy.writestr(name, _rewritten(xml) if b"vanish" in xml or b"oMath" in xml else xml)
    return shown


def _rewritten(xml: bytes) -> bytes:
    root = ElementTree.fromstring(xml)
    namespace = root.tag.removesuffix(_name(root))
    for element in root.iter():
        if _name(element) == "r" and _value(element, "rPr/{*}vanish", "0") not in ("0", "false", "off"):
            element.clear()
        elif _name(element) in ("oMath", "oMathPara"):
            text = _equation(element)
            element.clear()
            element.tag = f"{namespace}r"
            ElementTree.SubElement(element, f"{namespace}t").text = text
    written: bytes = ElementTree.tostring(root, "utf-8")
    return written


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _value(element: Element, path: str, default: str) -> str:
    """The value of the property at the path; `default` if it is not there."""
    found = element.find("{*}" + path)
    return default if found is None else next(iter(found.attrib.values()), "")


def _equation(element: Element) -> str:
    name = _name(element)
    parts = [_equation(part) for part in element if not _name(part).endswith("Pr") and _name(part) != "del"]
    text = _SEPARATORS.get(name, "").join(parts)
    match name:
        case "t":
            return element.text or ""
        case "d":
            text = _value(element, "dPr/{*}sepChr", "|").join(parts)
            return _value(element, "dPr/{*}begChr", "(") + text + _value(element, "dPr/{*}endChr", ")")
        case "nary":
            return _value(element, "naryPr/{*}chr", "∫") + "".join(parts[:-1]) + " " + "".join(parts[-1:])
        case "acc":
            return text + _value(element, "accPr/{*}chr", "\u0302")
        case "rad" if parts:
            return f"√[{parts[0]}]({parts[-1]})" if len(parts) > 1 and parts[0] else f"√({parts[-1]})"
    return text.join(marks_of_term(_SIGNS[name], text)) if text and name in _SIGNS else text
