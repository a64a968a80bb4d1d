"""A Sphinx extension for the generated pages: the commands, and the formulas in docstrings."""

import argparse
import itertools
import re

from docutils import nodes
from docutils.parsers.rst import Directive

from refbn.cli import build_parser


def commands(parser):
    """Each command's parser, and after it those of its own subcommands."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield inner
                yield from commands(inner)


class Commands(Directive):
    """A section for each command, with what its --help says."""

    def run(self):
        return [self.section(parser) for parser in commands(build_parser())]

    def section(self, parser):
        arguments, formatter = nodes.definition_list(), parser.formatter_class(parser.prog)
        for action in parser._actions:
            if action.dest != "help" and not isinstance(action, argparse._SubParsersAction):
                term = nodes.term(
                    "", "", nodes.literal(text=formatter._format_action_invocation(action))
                )
                meaning = nodes.paragraph(text=(action.help or "").replace("%%", "%"))
                arguments += nodes.definition_list_item("", term, nodes.definition("", meaning))
        section = nodes.section(ids=[nodes.make_id(parser.prog)])
        section += nodes.title(text=parser.prog)
        for text in (parser.description or "").split("\n\n"):
            section += nodes.paragraph(text=text)
        section += [nodes.literal_block(text=parser.format_usage().strip()), arguments]
        return section


def keep_formulas(app, what, name, obj, options, lines):
    """Docstrings are plain text. A paragraph that is laid out with spaces, as formulas and shapes
    are, is shown as it stands. In the others, * and | are only themselves."""
    converted, in_section = [], False
    for is_text, group in itertools.groupby(lines, key=bool):
        if not is_text:
            continue
        first, *_ = paragraph = list(group)
        in_section = bool(re.fullmatch(r"[A-Z]\w+:", first)) or (in_section and first[0] == " ")
        if first.lstrip().startswith(">>>"):
            converted += paragraph
        elif not in_section and any(re.search(r"^ |\S  +\S", line) for line in paragraph):
            converted += ["::", "", *(f"    {line}" for line in paragraph)]
        else:
            converted += [re.sub(r"(`[^`]*`)|([*|])", _escaped, line) for line in paragraph]
        converted.append("")
    lines[:] = converted


def _escaped(match):
    return match[1] or f"\\{match[2]}"


def setup(app):
    app.add_directive("commands", Commands)
    app.connect("autodoc-process-docstring", keep_formulas, priority=100)  # before napoleon's
    return {"parallel_read_safe": True}
