"""Each private name of Hydra's in vitmask/cli/_compat.py. A failure here names what Hydra has changed."""

import inspect

from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import OmegaConf

from vitmask.cli import _compat
from vitmask.cli.config_source import FileConfigSource


def test_get_args_parser():
    options = _compat.get_args_parser().parse_args(["-m", "-cd", "folder", "seed=1"])
    given = {name: value for name, value in vars(options).items() if value}
    assert given == {"multirun": True, "config_dir": "folder", "overrides": ["seed=1"]}
    others = {"help", "hydra_help", "cfg", "resolve", "info", "shell_completion", "experimental_rerun"}
    assert others | {"config_name", "config_path"} <= vars(options).keys()


def test_create_config_search_path_config_loader_impl_and_hydra(tmp_path):
    (tmp_path / "mine.yaml").write_text("seed: 0\n")
    search_path = _compat.create_config_search_path(str(tmp_path))
    assert search_path.get_path()[-1].provider == "schema"
    hydra = _compat.Hydra("test", _compat.ConfigLoaderImpl(search_path))
    assert hydra.compose_config("mine", ["seed=1"], RunMode.RUN).seed == 1
    assert list(inspect.signature(hydra.multirun).parameters)[:3] == [
        "config_name",
        "task_function",
        "overrides",
    ]


def test_hydra_main(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("seed: 0\n")
    options = (parser := _compat.get_args_parser()).parse_args(
        ["--cfg=job", f"--config-path={tmp_path}", "seed=1"]
    )
    _compat.hydra_main(options, parser, lambda config: None, None, "mine")
    assert capsys.readouterr().out == "seed: 1\n"


def test_callbacks():
    target = {"_target_": "hydra.experimental.callback.Callback"}
    callbacks = _compat.Callbacks(OmegaConf.create({"hydra": {"callbacks": {"mine": target}}}))
    assert [type(callback).__name__ for callback in callbacks.callbacks] == ["Callback"]


def test_sources_registry_and_stock_file_source():
    FileConfigSource.install()
    Plugins.instance().register(_compat.StockFileSource)  # as the job of a submitit launcher does
    assert _compat.SourcesRegistry.instance().resolve("file") is FileConfigSource
