"""libFuzzer, through Atheris, on the reader of case files. It may only refuse a file or a row."""

import contextlib
import gc
import sys
import tempfile
from pathlib import Path
from types import FunctionType

import atheris

from opsmith import cases
from opsmith.cases import case, parsing, table

# One by one, because Atheris's import hook does nothing under an editable install's loader.
for function in gc.get_objects():
    if type(function) is FunctionType and (function.__module__ or "").startswith(cases.__name__):
        atheris.instrument_func(function)


def read(data):
    path.write_bytes(data)
    try:
        rows = table.read(path)
    except ValueError as error:
        if not str(error).startswith(str(path)):
            raise
        return
    for row in rows:
        with contextlib.suppress(case.MalformedError, case.SkippedError, case.RefusedError):
            row.check_length()
            # Preparing checks a case and allocates nothing.
            if prepare := cases._OPERATIONS.get(row("OpName").lower()):
                prepare(parsing.parse(row))


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "cases.csv")
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    sample = Path(__file__).parents[1] / "python/cases/sample.csv"
    header, *lines = sample.read_text().splitlines()
    for number, line in enumerate(lines):
        (corpus / f"sample-{number}").write_text(f"{header}\n{line}")
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
