"""libFuzzer, through Atheris, on the reader of GGUF files. It may only refuse a file."""

import functools
import sys
import tempfile
from pathlib import Path

import atheris
import transformers
from instrumented import instrument

from opsmith._language import sources
from support.damaged_gguf import open_damaged

instrument(sources)
transformers.logging.set_verbosity_error()

with tempfile.TemporaryDirectory() as folder:
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    atheris.Setup(sys.argv, functools.partial(open_damaged, path=Path(folder, "model")))
    atheris.Fuzz()
