"""`attention=path/file.py:NAME`, the short form of `attention=custom attention.fn=...`.

Each address becomes an option of Hydra's `attention` group, so that one sweep can mix it with built-in names.
"""

import os
from pathlib import Path

from hydra.core.config_store import ConfigStore

_PREFIX = "address_"  # then the address in hex, which Hydra's grammar and its paths leave alone


def attention_options(value: str, config_dir: str | None) -> str:
    """The value of `attention=`, with an option in place of each address."""

    def option(choice: str) -> str:
        address = choice.strip("'\"")
        is_file = config_dir is not None and (Path(config_dir) / "attention" / f"{address}.yaml").exists()
        if is_file or address.endswith(".yaml") or not set(address) & {".", ":"}:
            return choice
        name = _PREFIX + os.fsencode(address).hex()
        ConfigStore.instance().store(name, {"name": "custom", "fn": address}, group="attention")
        return name

    return ",".join(map(option, value.split(",")))


def address_of(option: str) -> str:
    """What was typed for that option."""
    return os.fsdecode(bytes.fromhex(option.removeprefix(_PREFIX))) if option.startswith(_PREFIX) else option
