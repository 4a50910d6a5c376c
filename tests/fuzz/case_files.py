"""libFuzzer, through Atheris, on the reader of case files. It may only refuse a file or a row."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris
from instrumented import instrument

from opsmith import cases
from opsmith.cases import case, parsing, table

instrument(cases)

VERDICTS = (case.MalformedError, case.SkippedError, case.RefusedError, case.MismatchError)


def read(data):
    path.write_bytes(data)
    try:
        rows = table.read(path)
    except ValueError as error:
        if not str(error).startswith(str(path)):
            raise
        return
    for row in rows:
        operation = cases._OPERATIONS.get(row("OpName").lower())
        # Neither step allocates anything.
        for step in (operation.check, operation.prepare) if operation else ():
            with contextlib.suppress(*VERDICTS):
                row.check_length()
                step(parsing.parse(row))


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
