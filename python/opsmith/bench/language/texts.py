"""Two texts that come with Python, on different subjects and by different authors."""

import ast
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

_MODULES = (
    "argparse calendar configparser difflib ftplib heapq imaplib ipaddress mailbox pickletools "
    "random smtplib statistics tarfile threading"
)


def for_measuring() -> str:
    """The language reference's chapter on the types of objects."""
    return " ".join(topics["types"].split())


def for_calibrating() -> str:
    """The docstrings of modules about mail, networks, files and statistics."""
    library = Path(sysconfig.get_path("stdlib"))
    docstrings = (
        ast.get_docstring(node) or ""
        for name in _MODULES.split()
        for node in ast.walk(ast.parse((library / f"{name}.py").read_bytes()))
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
    )
    return " ".join(" ".join(docstrings).split())
