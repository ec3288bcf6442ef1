"""Runs the Python blocks of each page in order, as a reader would."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import batchops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda p: p.name)
def test_code_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(python_of(page))
    assert "batchops" in runpy.run_path(str(script))


IDIOMS = ROOT / "docs" / "idioms.md"


@pytest.mark.parametrize(
    ("stock", "ours"), re.findall(r"^\| `(.+)` \| `(.+)` \|$", IDIOMS.read_text(), re.MULTILINE)
)
def test_idiom_gives_what_the_stock_code_gives(stock, ours):
    def evaluate(expression):
        torch.manual_seed(0)
        names = dict(vars(batchops))
        exec(python_of(IDIOMS), names)
        return eval(expression, names)

    expected, got = evaluate(stock), evaluate(ours)
    if "rand" not in stock:
        torch.testing.assert_close(got, expected)
    elif "topk" in stock:
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    else:
        assert got.shape == expected.shape
        torch.testing.assert_close(got.flatten().sort().values, expected.flatten().sort().values)


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    functions = [name for name in batchops.__all__ if name.islower() or name in ("MLP", "Collator")]
    assert [name for name in functions if f"{name}(" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
