"""XML as a small tree with line numbers. No entity is expanded, and nothing is fetched."""

import re
from dataclasses import dataclass, field
from typing import NoReturn
from xml.parsers import expat

from refbn.errors import InputError

MAX_DEPTH = 100
MAX_TAGS = 2_000_000

_ENCODING = re.compile(
    rb"""\s*+<\?xml[^>]*?encoding\s*+=\s*+["']((?:iso|win|cp|gb|big5|shift|euc|koi|mac)[\w-]*)""",
    re.I,
)
# What real writers get wrong, and can mean only one thing.
_REPAIRS = re.compile(
    r"(?P<kept><!\[CDATA\[.*?(?:\]\]>|\Z))"
    r"|<!--.*?(?:-->|\Z)|<!-\s[^<>]*+>|<\?xml\s[^<>]*+>"  # -- in comments, aGrUM's <!- ->, <?XML
    r"|(?P<bare><(?=[\s\d=<.-])|&(?!#|[\w.-]++;))",  # states such as <5 and R&D
    re.I | re.S,
)


@dataclass(slots=True)
class Element:
    tag: str  # in lower case and without a namespace, like the names of its attributes
    attributes: dict[str, str]
    line: int
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        if self.children:
            raise InputError(f"line {self.line}: <{self.tag}> must hold text, not other elements")
        return "".join(self.pieces).strip()

    def all(self, *tags: str) -> list["Element"]:
        return [child for child in self.children if child.tag in tags]

    def one(self, tag: str) -> "Element":
        if len(found := self.all(tag)) != 1:
            raise InputError(f"line {self.line}: <{self.tag}> needs one <{tag}>, not {len(found)}")
        return found[0]

    def allow(self, *tags: str) -> None:
        """Refuse a child that the format does not have, since it may change the meaning."""
        for child in filter(lambda child: child.tag not in tags, self.children):
            raise InputError(f"line {child.line}: refbn cannot read <{child.tag}> in <{self.tag}>")


def parse_xml(text: str) -> Element:
    if text.count("<") + text.count("=") > MAX_TAGS:
        raise InputError(f"too large: the limit is {MAX_TAGS:,} tags and attributes")
    parser, path = expat.ParserCreate(), [Element("", {}, 1)]

    def refuse(cause: str) -> NoReturn:
        raise InputError(f"line {parser.CurrentLineNumber}: {cause}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(path) > MAX_DEPTH:
            refuse(f"elements are nested more than {MAX_DEPTH} deep")
        named = {_local(key): value for key, value in attributes.items()}
        path[-1].children.append(element := Element(_local(tag), named, parser.CurrentLineNumber))
        path.append(element)

    parser.buffer_text = parser.specified_attributes = True
    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: path.pop()
    parser.CharacterDataHandler = lambda piece: path[-1].pieces.append(piece)
    parser.EntityDeclHandler = lambda name, *_: refuse(f"the XML entity {name!r} is not allowed")
    try:
        # Standalone makes an undefined entity an error. Otherwise it would be dropped in silence.
        parser.Parse('<?xml version="1.0" standalone="yes"?>' + _REPAIRS.sub(_repair, text), True)
    except expat.ExpatError as error:
        is_cut_short = len(path) > 1 and error.code == 3
        cause = "it is cut short" if is_cut_short else expat.ErrorString(error.code)
        raise InputError(f"line {error.lineno}: invalid XML: {cause}") from None
    return path[0].children[0]


def declared_encoding(data: bytes) -> str | None:
    """By ISO-8859-1, Windows programs mean their own superset of it."""
    declared = None if data.isascii() else _ENCODING.match(data[:200])
    name = declared[1].decode().lower() if declared else None
    return "cp1252" if name == "iso-8859-1" else name


def _repair(match: re.Match[str]) -> str:
    if match["bare"]:
        return f"&#{ord(match['bare'])};"
    return match["kept"] or "\n" * match[0].count("\n")


def _local(name: str) -> str:
    return name.rpartition(":")[2].lower()
