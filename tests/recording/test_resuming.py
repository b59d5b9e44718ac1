"""A watched run loses nothing: not when it resumes, and not when its loop counts steps in its own way."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.commands import record, rows
from tests.recording.loops import Net, batch, fit
from vitmask import watch
from vitmask.errors import RunError
from vitmask.runs.directory import RunDirectory


def steps(directory, key="train/loss", file="metrics.jsonl"):
    return [row["step"] for row in rows(directory, key, file)]


def probed(directory):
    return steps(directory, "sites", "probes.jsonl")


def kept(directory):
    """All that the directory holds, but for the clock."""
    return (
        RunDirectory(directory).read() | {"updated": None, "seconds": None},
        rows(directory),
        probed(directory),
    )


def train(model, run, numbers):
    """One optimiser step for each of the numbers, which is logged with it."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for number in numbers:
        patches, labels = batch(0)
        (loss := F.cross_entropy(model(patches), labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log({"train/loss": loss}, step=number)


@pytest.fixture
def model(tmp_path):
    fit(model := Net(), watch(model, tmp_path, name="a", config={"lr": 1, "act": object()}))
    return model


def again(model, directory, **options):
    return watch(
        model, directory, resume=True, **{"name": "a", "config": {"lr": 1, "act": object()}} | options
    )


def test_a_directory_is_never_overwritten_but_can_be_resumed(model, tmp_path):
    with pytest.raises(RunError, match="resume=True"):
        fit(model, watch(model, tmp_path))
    before = record(tmp_path)
    with again(model, tmp_path) as run:
        train(model, run, [3, 4, 5])
    assert all(record(tmp_path)[key] == before[key] for key in ("id", "start"))
    assert (steps(tmp_path), probed(tmp_path)) == ([1, 2, 3, 4, 5], [1, 3, 5])
    assert record(tmp_path)["result"] == {}  # its score was of a step that has been trained again
    with again(model, tmp_path) as run:
        train(model, run, [None])
    assert (steps(tmp_path), record(tmp_path)["steps"]) == ([1, 2, 3, 4, 5, 6], 6)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"name": "b"}, "name was a and is now b"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"config": {"lr": 2}}, "config.lr was 1 and is now 2"),
    ],
)
def test_another_run_is_refused(other, words, model, tmp_path):
    before = kept(tmp_path)
    with pytest.raises(RunError, match=words):
        fit(model, again(model, tmp_path, **other), range(5, 7))
    assert kept(tmp_path) == before


def test_a_resume_with_no_step_left_keeps_everything(model, tmp_path, capfd):
    before = kept(tmp_path)
    with again(model, tmp_path):
        pass
    assert kept(tmp_path) == before
    assert before[0]["steps"] == 4
    assert not capfd.readouterr().err


@pytest.mark.parametrize("step", [0, 4])
def test_a_validation_before_the_first_step_drops_nothing(step, model, tmp_path):
    with again(model, tmp_path) as run:
        run.log({"val/top1": 50.0}, step=step)
        train(model, run, [5])
    assert steps(tmp_path) == [1, 2, 3, 4, 5]


def test_only_the_first_weights_may_start_the_log_over(model, tmp_path):
    before = kept(tmp_path)
    with pytest.raises(RunError, match="would replace the whole log"):
        fit(model, again(model, tmp_path))
    assert kept(tmp_path) == before
    fit(fresh := Net(), again(fresh, tmp_path), range(1, 3))
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    ("numbers", "logged"),
    [
        ([1, 2, 3] * 2, [1, 2, 3, 4, 5, 6]),
        ([0, 1, 2] * 2, [0, 1, 2, 3, 4, 5]),
        ([1, 1, 1, 2, 2, 2], [1, 1, 1, 2, 2, 2]),  # the epoch
    ],
)
def test_probes_go_on_however_the_loop_counts(numbers, logged, tmp_path):
    with watch(model := Net(), tmp_path, probe_every=2) as run:
        train(model, run, numbers)
    assert steps(tmp_path) == logged
    assert probed(tmp_path)[:3] == [1, 2, 4]
    assert probed(tmp_path)[-1] >= 5


def test_a_loop_that_counts_anew_resumes_at_the_end(tmp_path):
    with watch(model := Net(), tmp_path) as run:
        train(model, run, [1, 2, 3, 1])
    with watch(model, tmp_path, resume=True) as run:
        train(model, run, [2, 3, 1])
    assert steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7]


def test_no_secret_is_stored_and_another_one_resumes(tmp_path, monkeypatch):
    model = Net()
    for secret, numbers in (("hunter2", range(1, 3)), ("hunter3", range(3, 5))):
        monkeypatch.setattr(sys, "orig_argv", ["python", "mine.py", "--hf-token", secret, "--lr", "3"])
        config = {"hub": {"api_key": secret}, "url": f"https://me:{secret}@example.org"}
        fit(model, watch(model, tmp_path, config=config, resume=True), numbers)
    assert steps(tmp_path) == [1, 2, 3, 4]
    assert record(tmp_path)["command"][-2:] == ["--lr", "3"]
    assert not any(b"hunter" in file.read_bytes() for file in tmp_path.iterdir())
