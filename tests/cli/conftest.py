import pytest


@pytest.fixture
def no_report(monkeypatch):
    """For sweeps whose report is beside the point. Drawing it takes longer than their jobs."""
    monkeypatch.setattr("vitmask.cli.train.compare", lambda folders: None)
