"""The code in the README and the manual runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    f"{page.name}-{index}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "doc").glob("*.md"))]
    for index, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", BLOCKS)
def test_code_block(name, capsys):
    exec(BLOCKS[name], {})
    printed = capsys.readouterr().out
    assert printed
    for promised in re.findall(r"print\(.*\)  # (.*)", BLOCKS[name]):
        assert promised in printed
