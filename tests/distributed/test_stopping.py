"""Hang-ups, closed pipes, dead workers, frozen ranks and a scheduler's signals."""

import json
import multiprocessing
import os
import pty
import signal
import sys
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from tests.commands import Background, checkpoint, record, rows, srun_tasks, train, train_command, wait_until
from tests.distributed.mishaps import mishap
from vitmask import terminal
from vitmask.distributed.signals import StopSignals
from vitmask.errors import Interrupted

ENDLESS = ["trainer.max_steps=99999", "model.depth=1", "probes.enabled=false"]


def write_to(descriptor):
    for number in (1, 2):
        os.dup2(descriptor, number)
    sys.stdout, sys.stderr = (open(number, "w", closefd=False) for number in (1, 2))  # noqa: SIM115


def test_a_closed_terminal_saves_the_run(tmp_path):
    window, line = pty.openpty()

    def in_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
        os.close(window)
        write_to(line)

    with Background(train_command(tmp_path, *ENDLESS), in_the_terminal) as job:
        job.wait_for_step(tmp_path, 2)
        os.close(window)
        job.signal_group(signal.SIGHUP)
        assert job.exit_code() == 129
    os.close(line)
    assert record(tmp_path)["status"] == "interrupted"
    assert checkpoint(tmp_path)["step"] == rows(tmp_path)[-1]["step"]


def test_under_nohup_a_hang_up_changes_nothing():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopSignals() as signals:
            signal.raise_signal(signal.SIGHUP)
        assert (signals.received, signal.getsignal(signal.SIGHUP)) == (0, signal.SIG_IGN)
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("callbacks", ["none", "rich_progress_bar"])
def test_a_run_outlives_the_reader_of_its_output(callbacks, tmp_path):
    reader, writer = os.pipe()
    command = train_command(tmp_path, "model.depth=1", "trainer.max_steps=10", f"callbacks={callbacks}")
    with Background(command, lambda: (os.close(reader), write_to(writer))) as job:
        job.wait_for_step(tmp_path, 1)
        os.close(reader)
        assert job.exit_code() == 0
    os.close(writer)
    assert record(tmp_path)["status"] == "finished"


def test_a_killed_loader_worker_is_explained(tmp_path, capfd):
    with Background(train_command(tmp_path, *ENDLESS, *mishap("hang", step=2), "data.workers=1")) as job:
        job.wait_for_step(tmp_path, 2)
        wait_until((tmp_path / "mishap-2").exists)
        job.family[0].kill()
        assert job.exit_code() == 1
    printed = capfd.readouterr().err
    assert "lower data.workers" in printed
    assert "Traceback" not in printed


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("vitmask.distributed.signals.SECONDS_WITHOUT_PROGRESS", 0.5)
    monkeypatch.setattr("vitmask.distributed.processes.GRACE_SECONDS", 2)


@pytest.mark.parametrize(
    ("devices", "rank"),
    [(2, 1), pytest.param(3, 0, marks=pytest.mark.slow), pytest.param(1, 0, marks=pytest.mark.slow)],
)
def test_a_signal_ends_a_job_in_which_a_rank_hangs(devices, rank, impatient, tmp_path, capfd):
    overrides = [
        *mishap("hang", step=8, rank=rank),
        f"trainer.devices={devices}",
        "checkpoint.every_n_steps=4",
    ]
    with Background(train_command(tmp_path, *ENDLESS, *overrides)) as job:
        job.wait_for_step(tmp_path, 8)
        wait_until((tmp_path / "mishap-8").exists)
        os.kill(job.pid, signal.SIGTERM)
        assert job.exit_code() == 143
    assert "gave up waiting for the step to end" in capfd.readouterr().err
    assert (record(tmp_path)["status"], checkpoint(tmp_path)["step"]) == ("interrupted", 8)


def test_neither_a_slow_step_nor_a_slow_save_is_cut_off(impatient, tmp_path):
    def slow_down_saving(save=torch.save):
        def slow_save(*arguments, **options):
            (tmp_path / "saving").touch()
            time.sleep(6)  # more than three such steps
            save(*arguments, **options)

        torch.save = slow_save

    command = train_command(tmp_path, *ENDLESS, *mishap("dawdle", rank=1), "trainer.devices=2")
    with Background(command, slow_down_saving) as job:
        wait_until((tmp_path / "mishap-1").exists)
        job.signal_group(signal.SIGUSR1)
        assert job.exit_code() == 128 + signal.SIGUSR1
    assert (tmp_path / "saving").exists()
    assert checkpoint(tmp_path)["step"] == rows(tmp_path)[-1]["step"] >= 2


def test_a_second_ctrl_c_does_not_wait_for_the_step():
    with StopSignals() as signals:
        signals.defer()
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(Interrupted):
            signal.raise_signal(signal.SIGINT)


def test_a_suspended_rank_is_woken_so_that_the_step_is_saved(tmp_path):
    with Background(train_command(tmp_path, *ENDLESS, "trainer.devices=2")) as job:
        job.wait_for_step(tmp_path, 2)
        (last := max(job.family, key=lambda process: process.pid)).suspend()
        wait_until(lambda: last.status() == "stopped")
        os.kill(job.pid, signal.SIGTERM)
        assert job.exit_code() == 143
    assert checkpoint(tmp_path)["step"] == rows(tmp_path)[-1]["step"]


def as_submitit_task(task, requeue):
    """submitit's own signal handlers, with `requeue` in place of scontrol."""
    from submitit.core.job_environment import JobEnvironment
    from submitit.helpers import DelayedSubmission

    os.environ.update(task, SUBMITIT_EXECUTOR="slurm", SLURM_JOB_ID="1")
    environment, submission = JobEnvironment(), DelayedSubmission(print)
    environment._requeue = lambda countdown: requeue()
    submission.set_timeout(timeout_min=60, max_num_timeout=1)
    environment._handle_signals(None, submission)


def submitit_job(stack, directory, requeue):
    command = train_command(directory, *ENDLESS)
    jobs = [
        stack.enter_context(Background(command, partial(as_submitit_task, task, requeue)))
        for task in srun_tasks(2)
    ]
    jobs[0].wait_for_step(directory, 8)
    return jobs


def test_a_preempted_job_saves_and_is_requeued_before_any_rank_exits(tmp_path):
    def requeue():
        (tmp_path / "requeueing").touch()
        wait_until((tmp_path / "answered").exists)

    with ExitStack() as stack:
        jobs = submitit_job(stack, run := tmp_path / "run", requeue)
        for job in jobs:
            job.signal_group(signal.SIGTERM)
        wait_until(lambda: record(run)["status"] == "interrupted")
        for job in jobs:
            job.signal_group(signal.SIGUSR2)
        wait_until((tmp_path / "requeueing").exists)
        time.sleep(0.5)
        assert jobs[1].process.is_alive()
        (tmp_path / "answered").touch()
        assert [job.exit_code() for job in jobs] == [255, 143]
    assert checkpoint(run)["step"] == rows(run)[-1]["step"]


@pytest.mark.parametrize(
    ("frozen", "sent"),
    [
        (1, [signal.SIGTERM, signal.SIGUSR2]),
        pytest.param(1, [signal.SIGUSR2], marks=pytest.mark.slow),
        pytest.param(0, [signal.SIGUSR2], marks=pytest.mark.slow),
    ],
)
def test_under_srun_a_frozen_task_does_not_keep_rank_0_from_requeueing(
    frozen, sent, impatient, tmp_path, capfd
):
    with ExitStack() as stack:
        jobs = submitit_job(stack, tmp_path / "run", (tmp_path / "requeued").touch)
        jobs[frozen].signal_group(signal.SIGSTOP)
        for signum in sent:
            time.sleep(1.5)  # for the other rank to get stuck in a collective
            for job in jobs:
                job.signal_group(signum)
        assert jobs[1 - frozen].exit_code() == 128 + sent[0]
    assert f"Rank {1 - frozen} gave up waiting" in capfd.readouterr().err
    assert (tmp_path / "requeued").exists() == bool(frozen)


@pytest.mark.parametrize(
    ("sent", "requeues"),
    [(["SIGUSR2"], 1), (["SIGTERM", "SIGUSR2"], 1), (["SIGUSR2", "SIGTERM", "SIGUSR2"], 1), (["SIGTERM"], 0)],
)
def test_a_warning_reaches_the_schedulers_handler_once(sent, requeues, monkeypatch):
    monkeypatch.setattr("vitmask.distributed.signals.SECONDS_FOR_A_LATE_WARNING", 0.1)
    calls = []

    def run():
        with StopSignals() as signals:
            signals.defer()
            for name in sent:
                signal.raise_signal(signal.Signals[name])
            raise Interrupted(signals.received)

    with ExitStack() as stack:
        for signum in (signal.SIGTERM, signal.SIGUSR2):
            stack.callback(
                signal.signal, signum, signal.signal(signum, lambda number, _: calls.append(number))
            )
        with pytest.raises(Interrupted):
            run()
    assert calls == [signal.SIGUSR2] * requeues


def test_output_can_be_sent_to_a_file_as_plain_text(tmp_path):
    def job():
        terminal.send_output_to(tmp_path / "log")
        terminal.say("one", "bold")
        terminal.warn("two")
        print("three")
        os.write(2, b"four\n")

    (process := multiprocessing.get_context("fork").Process(target=job)).start()
    process.join()
    assert (tmp_path / "log").read_text() == "one\nWarning: two\nthree\nfour\n"


def test_a_stopped_job_is_interrupted_although_rank_0_saw_a_closed_connection(tmp_path, monkeypatch):
    def as_if_rank_1_gave_up_first(*arguments):
        failed = record(train(tmp_path / "alone")) | {"status": "failed", "error": "Connection closed"}
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "run" / "run.json").write_text(json.dumps(failed))
        raise Interrupted(signal.SIGTERM)

    monkeypatch.setattr("vitmask.cli.launch.run_ranks", as_if_rank_1_gave_up_first)
    assert record(train(tmp_path / "run", "trainer.devices=2", expect=143))["status"] == "interrupted"
