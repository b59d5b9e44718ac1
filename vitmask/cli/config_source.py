"""Where Hydra finds a config: in a YAML file, or for an address or a stack in the choice itself."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from vitmask.backend_names import NAMES, split_stack
from vitmask.cli._compat import SourcesRegistry, StockFileSource
from vitmask.errors import ConfigError
from vitmask.settings.keys import CONFIGS, DEFAULTS
from vitmask.targets import is_address

_MAX_BYTES, _MAX_VALUES = 1_000_000, 50_000
_PACKAGE_LINE = re.compile(r"^\s*#\s*@package[ \t]+(\S+)", re.MULTILINE)
_INTERPOLATION = re.compile(r"\$\{(?:[\w.]*\.)?(\w+)\}")


class FileConfigSource(StockFileSource):
    """Hydra's source of config files, which also serves addresses and checks the user's files.

    It has the name of Hydra's class, because a launcher's job registers that again and refuses another name.
    """

    @classmethod
    def install(cls) -> None:
        """`Plugins.register` would do, if it could replace a scheme."""
        SourcesRegistry.instance().types[cls.scheme()] = cls

    def is_config(self, config_path: str) -> bool:
        return _attention_section(config_path) is not None or super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        if (section := _attention_section(config_path)) is not None:
            config, package = OmegaConf.create(section), None
        elif Path(self.path) == CONFIGS:
            return super().load_config(config_path)
        else:
            text, config = _read(Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml"))
            stated = _PACKAGE_LINE.search(text)
            package = stated[1] if stated else "_global_" if _is_global(config_path, config) else None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


def _attention_section(config_path: str) -> dict[str, Any] | None:
    """The config that a choice of `attention=` spells out itself. None if it names a file in the group."""
    group, _, choice = config_path.partition("/")
    if group != "attention" or choice.endswith(".yaml"):
        return None
    members, options = split_stack(choice), {}
    if len(members) > 1 and members[-1] == "reference_upcast":  # the one choice that is not its own name
        members[-1], options = "reference", {"upcast": True}
    if any(map(is_address, members)):
        return {"name": "custom", "fn": "+".join(members), **options}
    return {"name": "+".join(members), **options} if len(members) > 1 and {*members} <= {*NAMES} else None


def _is_global(config_path: str, config: DictConfig) -> bool:
    """Whether a file that lacks its `# @package _global_` line can only be meant as if it had one."""
    group, keys = config_path.partition("/")[0], set(config) - {"defaults"}
    if group == "experiment":
        return True
    is_whole_config = "/" in config_path and bool(keys) and keys <= {*DEFAULTS, "hydra"}
    return is_whole_config and (group in keys or group not in (*DEFAULTS, "hydra"))


def _read(file: Path) -> tuple[str, DictConfig]:
    if file.stat().st_size > _MAX_BYTES:
        raise ConfigError(f"{file} is over {_MAX_BYTES:,} bytes, too large for a config. Check the file.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        document = yaml.compose(text, yaml.SafeLoader)
        if document is not None and not isinstance(document, yaml.MappingNode) and document.value:
            raise ConfigError(f"{file} holds no keys. Write each setting as `key: value`, with the space.")
        if document is not None and _count_values(document) > _MAX_VALUES:
            raise ConfigError(
                f"{file} has more than {_MAX_VALUES:,} values once its aliases and interpolations are "
                "written out. Use fewer of them."
            )
        config = OmegaConf.create(text)
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{file} is nested too deeply, or an alias holds itself. Flatten it.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file} is not valid YAML. Correct it here:\n{error}") from None
    assert isinstance(config, DictConfig)
    return text, config


def _count_values(document: yaml.Node) -> int:
    """Its size with aliases and interpolations written out. An interpolation is matched by its last name."""
    counted: dict[int, int] = {}
    by_name: dict[str, yaml.Node] = {}

    def count(node: yaml.Node) -> int:
        if id(node) not in counted:
            counted[id(node)] = 1  # for whatever inside it refers to it
            if isinstance(node, yaml.MappingNode):
                by_name.update((str(key.value), value) for key, value in node.value if key.id == "scalar")
                children = [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                children = node.value
            else:
                children = [by_name[name] for name in _INTERPOLATION.findall(node.value) if name in by_name]
            counted[id(node)] += sum(map(count, children))
        return counted[id(node)]

    return count(document)
