import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize("page", SAMPLES)
def test_code_samples_run(page):
    exec(compile(SAMPLES[page], page, "exec"), {})
