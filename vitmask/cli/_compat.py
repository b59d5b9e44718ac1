"""This package's uses of Hydra's private names. tests/cli/test_config_files.py has a test for each."""

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins

__all__ = ["FileConfigSource", "replace_config_source"]


def replace_config_source(source: type[FileConfigSource]) -> None:
    """Have Hydra read files with `source`. `Plugins.register` would do, if it could replace a scheme."""
    Plugins.instance()  # registers Hydra's own, which would fail after ours
    SourcesRegistry.instance().types[source.scheme()] = source
