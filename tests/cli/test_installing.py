import os
import site
import subprocess
import sys

import pytest

from tests.commands import QUICK, ROOT, record


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(source, tmp_path):
    target, package = tmp_path / "site", f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        package = next(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, package)
    # -S leaves out the hook through which the checkout is installed.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}
    arguments = ["train", "-m", "attention=reference,masked_safe", *QUICK, "hydra.sweep.dir=sweep"]
    run(sys.executable, "-S", target / "bin" / "vitmask", *arguments, cwd=tmp_path, env=env)
    assert record(tmp_path / "sweep" / "reference-seed0")["status"] == "finished"
    assert (tmp_path / "sweep" / "report.html").exists()
