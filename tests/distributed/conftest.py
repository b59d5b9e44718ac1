import os

import pytest


@pytest.fixture
def environment(monkeypatch):
    """A function that sets a launcher's variables. Those of a real launcher are hidden."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "MASTER_"))]:
        monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]
