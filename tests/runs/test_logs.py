import pytest

from vitmask.errors import RunError
from vitmask.runs.logs import Log


def test_a_follower_gets_each_line_once_it_is_whole(tmp_path):
    log = Log(tmp_path / "log")
    assert log.read_new() == []
    log.append([{"step": 1, "loss": float("nan"), "exact": 0.1 + 0.2}])
    with log.path.open("a", buffering=1) as file:
        print('{"step": ', end="", file=file, flush=True)
        assert log.read_new() == log.read() == [{"step": 1, "loss": None, "exact": 0.1 + 0.2}]
        print("2}", file=file)
    assert log.read_new() == [{"step": 2}]


@pytest.mark.parametrize("tail", ["", "\n\n", '\n{"step": 3, "lo', "\n\0\0\0"])
def test_only_the_last_line_may_be_torn(tail, tmp_path):
    (tmp_path / "log").write_text('\ufeff{"step": 1}\r\n{"step": 2}' + tail)
    assert Log(tmp_path / "log").read() == [{"step": 1}, {"step": 2}]
    (tmp_path / "log").write_text('{"step": 1}\n{"ste\n{"step": 3}' + tail)
    with pytest.raises(RunError, match="Line 2"):
        Log(tmp_path / "log").read()
