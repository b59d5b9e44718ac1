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


@pytest.mark.parametrize(
    "text",
    [
        '{"step": 1}\n{"step": 2}\n{"step": 3}\n',
        '\ufeff{"step": 1}\r\n\r\n{"step": 2}',
        '{"step": 1}\n{"step": 2}\n{"ste',
        '{"step": 1}\n{"step": 2}\n\0\0\0\n{"step": 4}\n',
    ],
)
def test_rewinding_keeps_every_row_up_to_the_step(text, tmp_path):
    (log := Log(tmp_path / "log")).path.write_bytes(text.encode())
    log.rewind(lambda row: row["step"] <= 2)
    log.append([{"step": 3}])
    assert log.read() == [{"step": 1}, {"step": 2}, {"step": 3}]


@pytest.mark.parametrize("line", [b'{"ste', b"\0\0\0", b"\xff\xfe", b'{"step": 92}'])
def test_rewinding_never_cuts_at_damage(line, tmp_path):
    (log := Log(tmp_path / "log")).path.write_bytes(text := b'{"step": 1}\n' + line + b'\n{"step": 3}\n')
    with pytest.raises(RunError, match="Line 2"):
        log.rewind(lambda row: row["step"] <= 3)
    assert log.path.read_bytes() == text
