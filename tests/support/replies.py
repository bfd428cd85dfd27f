"""Parses a reply that comes in pieces."""

from support.templates import FORMS


def parse(pieces, form, toolbox, thinking="none", is_cut=False):
    """Its fragments, with those that continue each other joined. The last piece ends it."""
    parser, parts = FORMS[form].new_parser(thinking, toolbox), []
    for index, piece in enumerate(pieces, 1):
        is_last = index == len(pieces)
        for kind, text in parser.feed(piece, last=is_last, is_cut=is_cut and is_last):
            if kind == "call" or not parts or parts[-1][0] != kind:
                parts.append((kind, []))
            parts[-1][1].append(text)
    return [(kind, "".join(pieces)) for kind, pieces in parts]
