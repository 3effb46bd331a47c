"""JSON documents, written a row at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

SCHEMA = 1


def document(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield the lines of a document. A list or an iterator becomes an array, one row a line.

    Everything outside ASCII is escaped, so the text is valid whatever bytes a name held.
    """
    line = f'{{"schema": {SCHEMA}'
    for key, value in fields.items():
        yield line + ","
        if not isinstance(value, list | Iterator):
            line = f" {json.dumps(key)}: {json.dumps(value)}"
            continue
        line = f" {json.dumps(key)}: ["
        comma = ""
        for row in value:
            yield line + comma
            line, comma = "  " + json.dumps(row), ","
        line += "]"
    yield line + "}"
