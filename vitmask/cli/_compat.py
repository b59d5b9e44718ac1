"""Hydra's private names. tests/cli/test_compat.py has a test for each."""

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as StockFileSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _run_hydra as hydra_main
from hydra._internal.utils import create_config_search_path, get_args_parser

__all__ = [
    "Callbacks",
    "ConfigLoaderImpl",
    "Hydra",
    "SourcesRegistry",
    "StockFileSource",
    "create_config_search_path",
    "get_args_parser",
    "hydra_main",
]
