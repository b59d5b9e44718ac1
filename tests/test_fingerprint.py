import importlib
import sys

import pytest

from vitmask.fingerprint import fingerprint
from vitmask.targets import forget_files

FILES = {
    "mine.py": '''
import functools
import math

import fp_kit.shapes
from fp_helpers import squash as soften

CAP = 3
TABLE = {}
TABLE["gain"] = 1.5


def register(function):
    TABLE[function.__name__] = function


@register
def registered(x):
    return x * 8


class Base:
    def finish(self, x):
        return x + 1


class Mine(Base):
    """Its story."""

    def forward(self, x, cap=CAP):
        from fp_late import late

        unrelated = late(soften(x)) * TABLE["gain"]
        return self.finish(fp_kit.shapes.square(unrelated) / math.sqrt(cap))


bound = functools.partial(Mine, size=7)


def unrelated():
    return 10


if __name__ == "__main__":
    CAP = 20
''',
    "fp_helpers.py": "def squash(x):\n    return _half(x)\ndef _half(x):\n    return x / 2\n"
    "def spare():\n    return 30\n",
    "fp_late.py": "def late(x):\n    return x - 4\n",
    "fp_kit/__init__.py": "",
    "fp_kit/shapes.py": "from .powers import *\ndef square(x):\n    return x**POWER\n",
    "fp_kit/powers.py": "POWER = 5\nOTHER = 40\n",
}


@pytest.fixture
def fingerprint_after(tmp_path, monkeypatch):
    def of(old="", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        assert old in "".join(FILES.values())
        for name, text in FILES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text.replace(old, new))
        for name in [name for name in sys.modules if name.startswith("fp_")]:
            del sys.modules[name]
        forget_files()
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        return fingerprint(f"{folder}/mine.py:bound", "attention.fn")

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("size=7", "size=8"),
        ("CAP = 3", "CAP = 4"),
        ("1.5", "2.5"),
        ("x + 1", "x + 2"),
        ("x * 8", "x * 9"),
        ("x / 2", "x / 3"),
        ("x - 4", "x - 5"),
        ("POWER = 5", "POWER = 6"),
        ("import math", "import cmath as math"),
    ],
)
def test_it_changes_with_all_that_the_code_reaches(old, new, fingerprint_after):
    assert fingerprint_after(old, new) != fingerprint_after()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Its story.", "Another."),
        ("CAP = 3", "import os\nCAP = (3)  # a comment"),
        ("return 10", "return 11"),
        ("CAP = 20", "CAP = 21"),
        ("return 30", "return 31"),
        ("OTHER = 40", "OTHER = 41"),
    ],
)
def test_and_with_nothing_else(old, new, fingerprint_after):
    assert fingerprint_after(old, new) == fingerprint_after()


def test_it_is_the_one_that_stored_runs_have(fingerprint_after):
    assert fingerprint_after() == "beb4f7b46a5bfbe3"
