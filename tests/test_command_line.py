import pytest

import batchops
from batchops.__main__ import main
from batchops._cli.demo import demo_jacobian, demo_shuffle


def run(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["batchops", *arguments])
    return main()


@pytest.mark.kernels
def test_check_passes(monkeypatch, capsys):
    assert run(monkeypatch, "check") == 0
    assert "ok: backward through laplacian" in capsys.readouterr().out


def test_check_reports_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(batchops, "shuffle", lambda x, *_, **__: x)
    assert run(monkeypatch, "check") == 1
    assert "FAILED: shuffle, rows of 9" in capsys.readouterr().out


def test_demo_verifies_both_workloads(capsys):
    assert demo_shuffle([3, 64, 64]) and demo_jacobian(samples=2)
    assert capsys.readouterr().out.count("x faster") == 2


def test_demo_notices_wrong_results(monkeypatch):
    jacobian = batchops.jacobian
    monkeypatch.setattr(batchops, "shuffle_weights_", lambda *_, **__: [])
    monkeypatch.setattr(batchops, "jacobian", lambda net, x: 1.01 * jacobian(net, x))
    assert not demo_shuffle([3, 64, 64]) and not demo_jacobian(samples=2)


def test_a_missing_command_shows_the_usage(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch)
    assert "usage" in capsys.readouterr().err
