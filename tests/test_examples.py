"""Runs each example at a small size. Those that download are skipped if the hub is out of reach."""

import re
import runpy

import pytest

import batchops

SMALL = {
    "burgers": "--steps 100 --points 200",
    "finetune_bert": "--reviews 20",
    "masked_autoencoder": "--batch 3 --length 50 --width 8",
    "permutation_test": "--size 20 --resamples 9000",
    "shuffle_resnet": "",
}
DOWNLOADS = {
    "finetune_bert": ("google-bert/bert-base-uncased", "tokenizer.json"),
    "shuffle_resnet": ("timm/resnet18.a1_in1k", "model.safetensors"),
}


@pytest.fixture
def run(pytestconfig, monkeypatch, capsys, tmp_path):
    def run(name):
        for module in ("matplotlib", "scipy", "transformers"):
            pytest.importorskip(module)
        if name in DOWNLOADS:
            import huggingface_hub as hub

            try:
                hub.hf_hub_download(*DOWNLOADS[name])
            except hub.errors.LocalEntryNotFoundError as error:
                pytest.skip(str(error))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *SMALL[name].split()])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_is_listed(pytestconfig):
    assert {path.stem for path in pytestconfig.rootpath.glob("examples/*.py")} == set(SMALL)


def test_burgers_learns_as_autograd_does(run, tmp_path):
    ours, stock = map(float, re.findall(r"relative error (\S+)", run("burgers")))
    assert ours == pytest.approx(stock, rel=0.1) and ours < 0.5
    assert (tmp_path / "burgers.png").stat().st_size > 10_000


def test_finetune_bert_is_as_accurate_with_either_collator(run):
    _, stock, ours = re.findall(r"accuracy (\S+)%", run("finetune_bert"))
    assert ours == stock


def test_masked_autoencoder_agrees(run):
    assert "agree exactly" in run("masked_autoencoder")


def test_masked_autoencoder_notices_a_wrong_result(run, monkeypatch):
    apply = batchops.apply_permutation
    monkeypatch.setattr(
        batchops, "apply_permutation", lambda x, p, dim, **rest: apply(x + 1, p, dim, **rest)
    )
    with pytest.raises(AssertionError, match="not equal"):
        run("masked_autoencoder")


def test_permutation_test_agrees(run):
    assert "The p-values agree" in run("permutation_test")


def test_permutation_test_notices_a_wrong_result(run, monkeypatch):
    shuffle = batchops.shuffle
    monkeypatch.setattr(batchops, "shuffle", lambda x, dim, per: shuffle(x, dim))
    with pytest.raises(SystemExit, match="The p-values differ"):
        run("permutation_test")


def test_shuffle_resnet_loses_its_answer_and_regains_it(run):
    before, shuffled, restored = re.findall(
        r"class +(\d+), probability (\S+)", run("shuffle_resnet")
    )
    assert before[0] == "834"  # "suit", which is what timm's own model sees in the photo
    assert restored == before and shuffled[0] != before[0]
