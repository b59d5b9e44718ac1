import json
import multiprocessing
import shutil

import pytest

from tests.commands import ROOT
from vitmask.errors import RunError
from vitmask.runs.directory import RunDirectory

FIXTURES = ROOT / "tests" / "release" / "fixtures"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 3}', "has format 3, and this vitmask reads 2. Upgrade vitmask"),
        ('{"format": 2, "status": "running"}', "is damaged"),
        ('{"format": "two"}', "is damaged"),
        ("[]", "is damaged"),
        ("{", "is damaged"),
    ],
)
def test_a_record_that_is_newer_or_damaged_is_refused(text, message, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(RunError, match=message):
        RunDirectory(tmp_path).read()


def test_the_first_write_upgrades_probes_of_both_releases_and_keeps_a_torn_line(tmp_path):
    run = RunDirectory(shutil.copytree(FIXTURES / "fee0a9f" / "custom", tmp_path / "run"))
    later = (FIXTURES / "d6fe91a" / "sweep" / "detached-seed0" / "probes.jsonl").read_text().splitlines()[-1]
    with run.probes.path.open("a") as file:
        file.write(f'{later}\n{{"step": 9, "si')
    rows, old_record = run.probes.read(), run.record_file.read_bytes()
    assert [row["sites"]["blocks.0.attn"]["fault_kind"] for row in rows] == [None, "detached"]
    for _ in range(2):  # the second time as after a crash between the two files
        run.record_file.write_bytes(old_record)
        run.update(status="running")
        *whole, torn = run.probes.path.read_text().splitlines()
        assert (list(map(json.loads, whole)), torn) == (rows, '{"step": 9, "si')
    assert json.loads(run.record_file.read_text())["format"] == 2


def test_the_lock_keeps_others_out_and_dies_with_its_holder_although_a_child_lives_on(tmp_path):
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()

    def loader_worker():
        ours.close()
        theirs.send("forked")
        theirs.poll(None)

    def hold():
        with RunDirectory(tmp_path).locked():
            (worker := fork.Process(target=loader_worker)).start()
            worker.join()

    (holder := fork.Process(target=hold)).start()
    with ours:
        try:
            assert ours.poll(60)
            with pytest.raises(RunError, match="in use by a live run"), RunDirectory(tmp_path).locked():
                pass
        finally:
            holder.kill()
            holder.join()
        with RunDirectory(tmp_path).locked():
            pass
