from pathlib import Path

import pytest

from ranks import run_on_ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_sharded_model_gets_the_unsharded_result(ranks, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"), prepend=":")
    run_on_ranks(ranks, Path(__file__).with_name("sharded_ranks.py"))
