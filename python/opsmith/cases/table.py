"""Splits a case file into rows of named cells."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opsmith.cases.case import MalformedError

_NEEDED = ("OpName", "OpParam", "InNum", "InDType", "InFormat", "InShape", "ExpectedError")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


class Row(NamedTuple):
    line: int
    columns: Sequence[str]
    cells: Sequence[str]

    def position(self, column: str) -> int | None:
        """Counted from 1."""
        return self.columns.index(_key(column)) + 1 if _key(column) in self.columns else None

    def __call__(self, column: str) -> str:
        """A cell without its spaces. That of a missing column is blank."""
        position = self.position(column)
        return (
            "".join(self.cells[position - 1].split())
            if position and position <= len(self.cells)
            else ""
        )

    def check_length(self) -> None:
        named = len("|".join(self.columns).rstrip("|").split("|"))
        if len(self.cells) < named or any(cell.strip() for cell in self.cells[named:]):
            raise MalformedError(
                str(min(len(self.cells), named) + 1),
                f"the row has {len(self.cells)} cells, but the header has {named}",
            )


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def read(path: Path) -> list[Row]:
    data = path.read_bytes()
    lines = re.split(r"\r\n|\r|\n", data.decode(json.detect_encoding(data), errors="replace"))
    for number, header in enumerate(lines, 1):
        for separator in "|\t,;":
            columns = [_key(cell) for cell in _split(header, separator)]
            if {"opname", "innum"} <= set(columns):
                _check_header(f"{path}, line {number}", columns)
                # A spreadsheet that took the file for commas or semicolons pads and quotes it.
                outer = header[-1] if separator == "|" and header[-1] in ",;\t" else None
                rows = (
                    Row(place, columns, _split(_unwrapped(line, outer), separator))
                    for place, line in _records(lines, number, separator)
                )
                return [row for row in rows if _is_case(row)]
    raise ValueError(f"{path} has no header line with the columns {', '.join(_NEEDED)}")


def _records(lines: Sequence[str], first: int, separator: str) -> Iterator[tuple[int, str]]:
    """The lines after the header, with their numbers. A quoted cell may hold line breaks."""
    width = len(_split(lines[first - 1], separator))
    while first < len(lines):
        last = first + 1
        if lines[first].count('"') % 2:
            closing = next((i for i in range(last, len(lines)) if lines[i].count('"') % 2), first)
            # A stray quote must not swallow the cases up to the next one.
            parts = lines[first : closing + 1]
            whole = any(len(_split(part.replace('"', ""), separator)) == width for part in parts)
            if not whole and len(_split(" ".join(parts), separator)) == width:
                last = closing + 1
        yield first + 1, " ".join(lines[first:last])
        first = last


def _unwrapped(line: str, outer: str | None) -> str:
    return line if outer is None else outer.join(_split(line, outer)).rstrip(outer)


def _is_case(row: Row) -> bool:
    text = "".join(row.cells).strip()
    comment = text.startswith(("#", "```")) and not row("OpName")
    return bool(text.strip(",;\x1a")) and not comment and _key(row("OpName")) != "opname"


def _check_header(place: str, columns: Sequence[str]) -> None:
    if missing := [name for name in _NEEDED if _key(name) not in columns]:
        raise ValueError(f"{place}: the header has no column {', '.join(missing)}")
    if len(set(named := list(filter(None, columns)))) < len(named):
        raise ValueError(f"{place}: the header names a column twice")
