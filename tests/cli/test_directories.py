"""Where a command writes, and the paths that it prints."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.commands import QUICK, record, train
from vitmask.cli.compose import HydraApp, compose
from vitmask.cli.main import main
from vitmask.cli.output_dir import claim
from vitmask.cli.overrides import CommandLine
from vitmask.runs.commands import for_shell


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize("arguments", [["hydra.run.dir=${now:%%S}"], ["-m", "hydra.sweep.dir=${now:%%S}"]])
def test_commands_that_start_in_the_same_second_get_a_directory_each(arguments):
    assert [str(HydraApp(CommandLine(arguments)).directory) for _ in range(3)] == ["%S", "%S_2", "%S_3"]


def test_no_two_claims_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, [tmp_path / "run"] * 32))) == 32


@pytest.mark.parametrize("arguments", [["optim.lr=-1"], ["-m", "seed=range(0,100000)"]])
def test_a_refused_command_gives_its_directory_back(arguments, tmp_path):
    assert main(["train", *QUICK, *arguments]) == 1
    assert not list((tmp_path / "work").glob("outputs/*"))


def test_a_tilde_is_the_home_folder(tmp_path):
    train("~/run", "logger=csv", "logger.csv.save_dir=~/logs")
    assert record(tmp_path / "home" / "run")["status"] == "finished"
    assert list((tmp_path / "home").glob("logs/csv/metrics.csv"))
    (tmp_path / "home" / "experiment").mkdir()
    (tmp_path / "home" / "experiment" / "mine.yaml").write_text("hydra: {sweep: {dir: ~/sweep}}")
    line = CommandLine(["-m", "--config-dir=~", "experiment=mine"])
    assert HydraApp(line).directory == tmp_path / "home" / "sweep"
    assert main(["resume", "~/run"]) == 0
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize("name", ["plain", "a b", "it's $(x); é", "a,b", "${x}", "a\\"])
def test_a_printed_path_is_read_back(name, tmp_path):
    typed = shlex.split(for_shell("data.root", tmp_path / name))
    assert compose(typed)["data"]["root"] == str(tmp_path / name)


def test_the_limit_on_jobs_counts_the_sweepers_params(tmp_path, capfd):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "hydra:\n  sweeper:\n    params:\n      seed: range(0,1000000000)\n      optim.lr: 1,2,3"
    )
    assert main(["train", "-m", f"--config-dir={tmp_path}", "experiment=mine", "optim.lr=1,2"]) == 1
    assert "2,000,000,000 jobs" in capfd.readouterr().err
