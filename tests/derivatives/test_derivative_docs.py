"""The code in the pages about derivatives runs, and prints what they show."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["derivatives.md", "models.md"])
def test_code_blocks(page, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    code, shown = (re.findall(f"```{kind}\n(.*?)```", text, re.S) for kind in ("python", "text"))
    assert code
    exec("".join(code), {"__name__": "page"})
    assert capsys.readouterr().out == "".join(shown)
