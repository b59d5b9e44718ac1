from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.commands import rows
from tests.recording.loops import Net, fit
from vitmask import watch
from vitmask.recording import speed


def test_a_watched_loop_logs_the_peak_of_its_memory_and_not_what_is_left(tmp_path):
    def spike(step, patches):
        if step == 15:
            held = b"x" * 200_000_000
            during.append(psutil.Process().memory_info().rss)
            del held
        return patches

    during, model = [], Net()
    fit(model, watch(model, tmp_path), range(1, 21), spoil=spike)
    (row,) = rows(tmp_path, file="speed.jsonl")
    assert row["speed/peak_memory_mb"] > during[0] / 1e6 - 10
    assert "speed/data_wait_share" not in row


@pytest.mark.parametrize(("first_wait", "wait", "warnings"), [(0.1, 0.1, 1), (60, 0.01, 0)])
def test_a_run_that_keeps_waiting_says_so_once(first_wait, wait, warnings, monkeypatch, capfd):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(speed, "time", clock)
    meter = speed.Speedometer(torch.device("cpu"))
    meter.advice = lambda share: "Add workers."
    for step in range(1, 301):
        meter.start_waiting()
        clock.now += first_wait if step == 1 else wait
        meter.stop_waiting()
        clock.now += 0.1
        if meter.is_due(step):
            row = meter.row(step, images=80)
    assert row["speed/images_per_second"] == pytest.approx(8 / (0.1 + wait))
    assert row["speed/data_wait_share"] == pytest.approx(wait / (0.1 + wait))
    said = capfd.readouterr().err
    assert said.count("Warning") == said.count("waits for data 50% of the time. Add workers.") == warnings


def test_a_row_has_the_share_of_the_machine_that_other_programs_left(monkeypatch):
    Times = namedtuple("Times", "user guest steal idle iowait")
    machine, own = iter([Times(50, 5, 0, 50, 0), Times(54, 7, 1, 52, 1)]), iter([(9, 1, 0, 0), (10, 1, 1, 0)])
    monkeypatch.setattr(speed, "psutil", SimpleNamespace(cpu_times=lambda: next(machine)))
    monkeypatch.setattr(speed, "os", SimpleNamespace(times=lambda: next(own)))
    monkeypatch.setattr(speed, "multiprocessing", SimpleNamespace(active_children=list))
    # Of eight seconds, three were idle, and two were its own and those of a worker that has ended.
    assert speed.Speedometer(torch.device("cpu")).row(10, images=80)["speed/machine_share"] == 5 / 8
