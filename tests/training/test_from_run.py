import json
import shutil

import pytest

from tests import datasets
from tests.commands import checkpoint, interrupted, losses, own, record, resumed, rows, train
from vitmask.cli.main import main
from vitmask.settings.keys import DEFAULTS

RECIPE = [
    "attention=reference_upcast",
    "augment=standard",
    "optim.ema_decay=0.9",
    "optim.warmup_steps=2",
    "seed=3",
]


def from_run(parent, directory, *overrides, expect=0):
    where = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
    assert main(["train", f"from_run={parent}", *overrides, f"{where}={directory}"]) == expect
    return directory


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train(tmp_path_factory.mktemp("a parent, finished"), *RECIPE, "attention.label='\\${cost}'")


def test_with_no_overrides_it_is_the_run_going_on(parent, tmp_path):
    stopped = interrupted(tmp_path / "stopped", 2, *RECIPE)
    before = (stopped / "run.json").read_text()
    assert rows(from_run(stopped, tmp_path / "run")) == rows(parent)[2:]
    assert (stopped / "run.json").read_text() == before


def test_more_steps_with_each_of_several_backends(parent, tmp_path):
    sweep = from_run(parent, tmp_path, "-m", "attention=sdpa,masked_safe", "trainer.max_steps=7")
    ours, theirs = sweep / "masked_safe-seed3", sweep / "sdpa-seed3"
    assert [row["step"] for row in rows(ours, "train/loss")] == [5, 6, 7]
    assert losses(ours) == pytest.approx(losses(theirs), abs=1e-5)
    assert record(ours)["config"]["attention"] == DEFAULTS["attention"] | {"name": "masked_safe"}
    assert record(ours)["config"]["augment"] == record(parent)["config"]["augment"]
    first_weights = [record(run)["start"]["fingerprint"] for run in (ours, theirs, parent)]
    assert first_weights[0] == first_weights[1] != first_weights[2]
    assert json.loads((sweep / "comparison.json").read_text())["backends"]["masked_safe"]["answer"] == "luck"


def test_the_new_optimiser_settings_count(parent, tmp_path, capfd):
    def optimiser(*overrides):
        run = from_run(parent, tmp_path / overrides[0], *overrides, "trainer.max_steps=5")
        assert record(run)["backend"] == "${cost}"
        return checkpoint(run)["optimizer"]

    kept = optimiser("optim.weight_decay=0.3")
    assert [group["weight_decay"] for group in kept["param_groups"]] == [0, 0.3]
    assert kept["state"][0]["step"] == 5
    assert optimiser("optim.layer_decay=0.5")["state"][0]["step"] == 1
    assert capfd.readouterr().err.count("no momentum") == 1


def test_it_resumes_without_its_parent_and_writes_nothing_there(tmp_path, monkeypatch):
    writing = own("logger", "Lines", name="lines", save_dir="${hydra:runtime.output_dir}")
    parent = train(tmp_path / "parent", *writing)
    before = (parent / "lines").read_text()
    monkeypatch.setenv("INTERRUPT_AT", "5")
    more = ["trainer.max_epochs=0.014", *own("callbacks.interrupt", "Interrupt")]
    run = from_run(parent, tmp_path / "run", *more, expect=143)
    assert (parent / "lines").read_text() == before
    shutil.rmtree(parent)
    assert [row["step"] for row in rows(resumed(run), "train/loss", "lines")] == [5, 6, 7]
    assert record(run)["first_step"] == 4


def test_what_it_cannot_do_is_refused(parent, tmp_path, capfd):
    other_classes = ["data=folder", f"data.root={datasets.folders(tmp_path / 'data')}", "trainer.max_steps=9"]
    for overrides, remedy in [
        ([], "Raise trainer.max_steps"),
        (["model=vit_tiny"], "would be ignored"),
        (other_classes, "use model.weights"),
    ]:
        assert not from_run(parent, tmp_path / "run", *overrides, expect=1).exists()
        assert remedy in capfd.readouterr().err
