"""This package's uses of Hydra's private names. tests/cli/test_config_files.py has a test for each."""

from hydra._internal.core_plugins.file_config_source import FileConfigSource as StockFileSource
from hydra._internal.sources_registry import SourcesRegistry

__all__ = ["StockFileSource", "replace_config_source"]


def replace_config_source(source: type[StockFileSource]) -> None:
    """Have Hydra read files with `source`. `Plugins.register` would do, if it could replace a scheme.

    The class must be named as Hydra's is. A launcher's job registers Hydra's again, and refuses another name.
    """
    SourcesRegistry.instance().types[source.scheme()] = source
