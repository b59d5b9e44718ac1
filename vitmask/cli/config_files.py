"""Read a user's YAML files for Hydra, as people write them, and say what is wrong with one that is broken."""

import re
from pathlib import Path

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from vitmask.cli._compat import StockFileSource
from vitmask.errors import ConfigError
from vitmask.settings.keys import CONFIGS, DEFAULTS

_MAX_BYTES, _MAX_VALUES = 1_000_000, 50_000
_PREAMBLE = re.compile(r"(?:[ \t]*(?:#.*|%.*|---[ \t]*(?:#.*)?)?\n)*")
_INTERPOLATED = re.compile(r"\$\{(?:[\w.]*\.)?(\w+)\}")
_PACKAGE = re.compile(r"#\s*@package[ \t]+(\S+)")


class FileConfigSource(StockFileSource):
    """Hydra's source of config files, with checks on those that are not our own."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")
        if Path(self.path) == CONFIGS or not file.is_file():
            return super().load_config(config_path)
        text, config = _read(file)
        preamble = _PREAMBLE.match(text)
        stated = _PACKAGE.search(preamble[0]) if preamble else None
        package = stated[1] if stated else "_global_" if _is_global(config_path, config) else None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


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
        raise ConfigError(_explain(file, error)) from None
    assert isinstance(config, DictConfig)
    return text, config


def _count_values(document: yaml.Node) -> int:
    """With aliases and interpolations written out. An interpolation is matched by its last name alone."""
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
                children = [by_name[name] for name in _INTERPOLATED.findall(node.value) if name in by_name]
            counted[id(node)] += sum(map(count, children))
        return counted[id(node)]

    return count(document)


def _explain(file: Path, error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{file} is not valid YAML: {str(error).splitlines()[0]}. Correct it."
    place = f"{file}, line {error.problem_mark.line + 1},"
    if "'\\t'" in str(error.problem):
        return f"{place} has a tab, which YAML does not allow there. Use spaces."
    return (
        f"{place} is not valid YAML: {', '.join(filter(None, (error.context, error.problem)))}. Correct it."
    )
