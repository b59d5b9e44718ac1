"""Hydra's private names. tests/cli/test_compat.py has a test for each."""

from argparse import ArgumentParser

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as StockFileSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _run_hydra as hydra_main
from hydra._internal.utils import create_config_search_path
from hydra._internal.utils import get_args_parser as _get_args_parser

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


def get_args_parser() -> ArgumentParser:
    """Hydra's parser. Python 3.14 would refuse it, since the help of one flag is no `str`."""
    ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
    try:
        return _get_args_parser()
    finally:
        del ArgumentParser._check_help  # type: ignore[attr-defined]
