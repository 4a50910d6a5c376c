import csv
import io
from pathlib import Path

import pytest

from opsmith import cli
from opsmith.cases import block_copy, product

SAMPLE = (Path(__file__).parent / "sample.csv").read_text()
HEADER, *LINES = SAMPLE.splitlines()
ALL_PASS = f"{len(LINES)} passed, 0 failed, 0 skipped"


@pytest.fixture
def run(tmp_path, capsys):
    def run(contents):
        path = tmp_path / "cases.csv"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        status = cli.main(["cases", str(path)])
        output = capsys.readouterr()
        return status, (output.out + output.err).splitlines()

    return run


def one_case(name, **changes):
    line = next(line for line in LINES if line.split("|")[1] == name)
    cells = dict(zip(HEADER.split("|"), line.split("|"), strict=True)) | changes
    return f"{HEADER}\n\n{'|'.join(cells.values())}\n"


def rewritten(old, new):
    rows, text = list(csv.reader(SAMPLE.splitlines(), delimiter=old)), io.StringIO()
    width = max(map(len, rows))
    csv.writer(text, delimiter=new).writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "contents",
    [
        SAMPLE,
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("tiled", "tuilé").encode("cp1252"),
        "My cases\n\n" + SAMPLE.upper().replace("|", " | ").replace("\n", "\n||\n"),
        *(rewritten("|", separator) for separator in ",;\t"),
        rewritten(";", ";"),
        SAMPLE.replace("\n1|", "\n# Copies\n#N/A|"),
        rewritten("|", ",").replace(",copy,", ',"a cell of\ntwo lines",'),
        SAMPLE.replace("|copy|", '|a 5" copy|').replace("|bias|", '|a 3" bias|'),
        f"```csv\n{SAMPLE}```\n",
    ],
    ids=[
        "clean",
        "bom",
        "utf-16",
        "cp1252",
        "titled",
        "commas",
        "semicolons",
        "tabs",
        "padded",
        "hashes",
        "line break",
        "stray quotes",
        "fenced",
    ],
)
def test_the_sample_passes_as_people_save_it(run, contents):
    status, lines = run(contents)
    assert (status, lines[-1]) == (0, ALL_PASS), lines
    assert lines[1].startswith(f"[2/{len(LINES)}] 2 ")


def test_a_case_that_expects_no_error_runs_whatever_atb_would_say(run, monkeypatch):
    contents = (Path(__file__).parent / "beyond_the_rules.csv").read_text()
    count = len(contents.splitlines()) - 1
    status, lines = run(contents)
    assert (status, lines[-1]) == (0, f"{count} passed, 0 failed, 0 skipped"), "\n".join(lines)

    real = product.matmul_all_reduce
    monkeypatch.setattr(product, "matmul_all_reduce", lambda *a, **k: -real(*a, **k))
    monkeypatch.setattr(block_copy, "block_copy", lambda *_: None)
    passed = [line.split()[1] for line in run(contents)[1] if line.endswith(": passed")]
    assert passed == ["copy_nothing:", "no_rows:"]


def test_a_given_file_passes(request, run):
    if (path := request.config.getoption("--cases")) is None:
        pytest.skip("needs --cases PATH")
    status, lines = run(path.read_bytes())
    assert (status, lines[-1]) == (0, f"{len(lines) - 1} passed, 0 failed, 0 skipped")


def test_a_copy_that_does_nothing_fails_though_the_range_gives_zeros(run, monkeypatch):
    monkeypatch.setattr(block_copy, "block_copy", lambda *_: None)
    status, lines = run(one_case("copy"))
    assert (status, lines[-1]) == (1, "0 passed, 1 failed, 0 skipped")
    assert "is not a copy of" in lines[0]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("integers", lambda real, x1, x2, c, **rest: real(x1 * 0, x2, c, **rest)),
        ("residual", lambda real, x1, x2, c, **rest: real(x1, x2, c, **rest | {"x3": None})),
        ("groups", lambda real, x1, x2, c, **rest: 2 * real(x1, x2, c.on_host("", 0, 1), **rest)),
    ],
)
def test_a_wrong_product_fails(run, monkeypatch, name, fault):
    real = product.matmul_all_reduce
    monkeypatch.setattr(product, "matmul_all_reduce", lambda *a, **k: fault(real, *a, **k))
    assert run(one_case(name))[1][-1] == "0 passed, 1 failed, 0 skipped"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bias", {"InShape": "3,x;7,24;1,7"}, "line 3, column 8 (InShape): expected whole"),
        ("bias", {"InDType": "float16;float16"}, "column 6 (InDType): expected 3 entries"),
        ("bias", {"InFormat": "nd;nd;\x1b[2J"}, "column 7 (InFormat): expected one of"),
        ("bias", {"OpParam": "{hasBias}"}, "column 4 (OpParam): expected a JSON object"),
        ("bias", {"OpParam": '{"hasBias":"no"}'}, "column 4 (OpParam): hasBias must be bool"),
        ("bias", {"InNum": "three"}, "column 5 (InNum)"),
        ("bias", {"DataGenRange": "1;2;3"}, "column 14 (DataGenRange): expected a range"),
        ("bias", {"OpName": ""}, "column 3 (OpName)"),
        ("bias", {"ExpectedError": "fine"}, "column 17 (ExpectedError)"),
        ("bias", {"ExpectedError": "NO_ERROR|more"}, "column 18: the row has 18 cells"),
        ("bias", {"ExpectedError": "I:ERROR_INVALID_PARAM"}, "but the case is valid"),
        ("no_bias", {"ExpectedError": "NO_ERROR"}, "got I:ERROR_INVALID_IN_TENSOR_NUM"),
        ("depths_differ", {"ExpectedError": "NO_ERROR", "SocVersion": "Ascend950"}, "K = 24"),
        ("no_bias", {"ExpectedError": "S:ERROR_INVALID_IN_TENSOR_NUM"}, "expected S:"),
    ],
)
def test_a_failure_names_its_place_and_the_rest_still_runs(run, name, changes, message):
    status, lines = run(one_case(name, **changes) + LINES[0])
    assert (status, lines[-1]) == (1, "1 passed, 1 failed, 0 skipped")
    assert message in lines[0]
    assert lines[0].isprintable()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("copy_only_checked", {"ExpectedError": "NO_ERROR"}, "the limit is 2147483648"),
        ("residual", {"OpParam": '{"rankSize":4096,"hasResidual":true}'}, "the limit is 8"),
        ("residual", {"OpParam": '{"rankSize":2,"backend":"lcoc","type":5}'}, "type 5 is not"),
        ("depths_differ", {"SocVersion": "Ascend950"}, "rules for the Ascend 950 are not known"),
        ("copy_floats", {"SocVersion": "Ascend910_95"}, "rules for the Ascend 910_95 are not"),
        ("bias", {"ExpectedError": "S:ERROR_RT_FAIL"}, "S:ERROR_RT_FAIL are not known"),
        ("floats", {"InDType": "bool;bool", "SocVersion": "Ascend950"}, "no product of bool"),
        ("bias", {"OpName": "RopeOperation"}, "RopeOperation is not one of"),
        ("bias", {"InTensorFile": "x.bin;w.bin;b.bin"}, "dumps"),
    ],
)
def test_a_skip_gives_its_reason(run, name, changes, reason):
    status, lines = run(one_case(name, **changes))
    assert (status, lines[-1]) == (0, "0 passed, 0 failed, 1 skipped")
    assert reason in lines[0]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\x00\xff\x01", "no header line"),
        (HEADER, "no cases"),
        (SAMPLE.replace("|InShape", "|Size"), "line 1: the header has no column InShape"),
    ],
    ids=["binary", "header", "column"],
)
def test_a_bad_file_names_the_cause(run, contents, message):
    status, lines = run(contents)
    assert status == 1
    assert message in lines[0]
