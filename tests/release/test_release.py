"""What the release wrote, and what was written against it, still works. make_fixtures.py made the files."""

import json
import runpy
import shutil

import pytest
import timm
import torch

from tests.commands import checkpoint, record, rows
from tests.release.make_fixtures import FIXTURES, HERE, PLACEHOLDER
from vitmask.cli.main import main


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A copy to work in, as if the release had written it there."""
    folder = shutil.copytree(FIXTURES, tmp_path / "files")
    for file in folder.rglob("run.json"):
        file.write_text(file.read_text().replace(PLACEHOLDER, str(folder)))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("name", ["stopped", "custom"])
@pytest.mark.parametrize("by_its_command", [False, True])
def test_a_stopped_run_goes_on(name, by_its_command, files):
    before = record(files / name)
    command = before["command"][1:] if by_its_command else ["resume", name]
    assert main([*command, "trainer.accelerator=cpu"]) == 0
    assert [row["step"] for row in rows(files / name, "train/loss")] == list(range(1, 61))
    assert record(files / name)["format"] == 2
    assert all(
        "dtype" in site for row in rows(files / name, file="probes.jsonl") for site in row["sites"].values()
    )
    assert (record(files / name)["status"], record(files / name)["id"]) == ("finished", before["id"])


def test_an_edit_to_the_function_of_a_stopped_run_is_still_refused(files, capfd):
    source = files / "my_attention.py"
    source.write_text(source.read_text().replace("-0.5", "-0.25"))
    assert main(["resume", "custom"]) == 1
    assert "the code of" in capfd.readouterr().err


def test_a_sweep_compares_as_it_did_and_takes_more_seeds(files):
    def verdicts():
        return json.loads((files / "sweep" / "comparison.json").read_text())["backends"]

    before = verdicts()
    assert main(["compare", "sweep"]) == 0
    for name, then in before.items():
        for key in ("numerics", "outcome", "seeds", "top1", "val_loss", "largest_loss_gap"):
            assert verdicts()[name][key] == then[key]
        assert verdicts()[name]["decided_by"] == then["decided_by"] | {"judged_against": "softmax"}
    settings = [part for part in record(files / "sweep" / "sdpa-seed0")["command"][2:] if "seed=" not in part]
    more = ["-m", "attention=sdpa,reference", "seed=1,2", "hydra.sweep.dir=sweep", "trainer.accelerator=cpu"]
    assert main(["train", *(part for part in settings if part != "attention=sdpa"), *more]) == 0
    assert {name: found["seeds"] for name, found in verdicts().items()} == {
        name: [0, 1, 2] for name in before
    }


def test_a_checkpoint_scores_exports_and_starts_a_new_run(files):
    run = files / "sweep" / "sdpa-seed0"
    assert main(["eval", f"model.weights={run}", "trainer.accelerator=cpu", "hydra.run.dir=scored"]) == 0
    assert record(files / "scored")["result"] == pytest.approx(record(run)["result"], rel=1e-5)
    assert main(["export", str(run), "exported"]) == 0
    exported = timm.create_model("local-dir:exported", pretrained=True)
    torch.testing.assert_close(exported.state_dict(), checkpoint(run)["state_dict"], rtol=0, atol=0)
    assert main(["train", "from_run=stopped", "trainer.accelerator=cpu", "hydra.run.dir=next"]) == 0
    assert rows(files / "next")[-1]["step"] == 60


def test_a_program_written_against_the_release(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(HERE / "public_surface.py", run_name="__main__")
    assert "Error" not in capfd.readouterr().err
