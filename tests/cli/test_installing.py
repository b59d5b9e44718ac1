import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

from tests.commands import QUICK, ROOT, record


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def test_the_wheel_holds_every_file_of_the_package_and_its_configs(tmp_path):
    expected = set()
    for folder, prefix in [("vitmask", ""), ("configs", "vitmask/")]:
        copy = shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        expected |= {f"{prefix}{file.relative_to(tmp_path)}" for file in copy.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    run(sys.executable, "-m", "build", "--no-isolation", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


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
