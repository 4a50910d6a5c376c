import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# A block that is marked `py` is a fragment, and is not run.
SAMPLES = {
    name: blocks
    for name, text in PAGES.items()
    if name != "CHANGELOG.md" and (blocks := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def script(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "scripts" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("page", SAMPLES)
def test_code_samples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in SAMPLES[page]:
        code = compile(block, page, "exec")
        if re.search("HuggingFaceTB/|sentence-transformers/", block):
            request.getfixturevalue("download")(exec, code, names)
        else:
            exec(code, names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page], flags=re.DOTALL)
    for link in re.findall(r"\]\((?!http)(.*?)\)", prose):
        name, _, anchor = link.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), link
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, link


def test_the_python_reference_is_current():
    pytest.importorskip("torchrec")
    assert script("reference_page").page() == PAGES["docs/python.md"], (
        "run scripts/reference_page.py"
    )


def test_the_cpp_reference_lists_every_header():
    listed = set(re.findall(r"`(\w+\.h)`", PAGES["docs/cpp.md"]))
    assert listed == {header.name for header in (ROOT / "include/opsmith").iterdir()}


def test_the_summary_of_a_benchmark_names_its_worst_case():
    pytest.importorskip("matplotlib")
    module = script("performance_page")
    rows = [{"case": name, "x": ratio} for name, ratio in [("a", 4.0), ("b | c", 0.25), ("d", 1.0)]]
    table = module.Table("", rows, charted={"x": "Sums / a peer"})
    table.add_geometric_mean()
    figures = {"operators": module.markdown(module.summary([table], of_limits=False))}
    page = module.filled("Above\n<!-- figures: operators -->\nold\n<!-- end -->\nBelow", figures)
    assert page.splitlines()[4:] == [
        r"| Sums | a peer | 3 | 1 | 4 | 1 | 0.25 | b \| c |",
        "<!-- end -->",
        "Below",
    ]
