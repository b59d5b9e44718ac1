"""Build what a `_target_` describes, with Hydra. A target may also be `path/file.py:name`."""

from collections.abc import Mapping
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from vitmask.cli.stored import literal
from vitmask.errors import ConfigError
from vitmask.settings.keys import map_strings
from vitmask.targets import importable_address, locate, place_of


def instantiate(config: Mapping[str, Any], key: str, **arguments: Any) -> Any:
    """Call the config's target with its other keys and `arguments`. Errors name `key`, the config's own."""

    def importable(name: str, text: str) -> str:
        if name != "_target_":
            return text
        locate(text, f"{key}._target_")
        return importable_address(text)

    try:
        return hydra.utils.instantiate(literal(map_strings(config, importable)), _convert_="all", **arguments)
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise ConfigError(
            f"Cannot build {key} from {config['_target_']}{place_of(cause)}: {type(cause).__name__}: "
            f"{cause}\nIt was given "
            f"{', '.join(name for name in (*config, *arguments) if name != '_target_') or 'nothing'}. Fix "
            f"that code, or the keys under {key}."
        ) from error
