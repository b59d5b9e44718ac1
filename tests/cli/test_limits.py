"""Every numeric key has limits, and so do those that go to timm."""

import re

import pytest

from vitmask.errors import ConfigError
from vitmask.settings import Settings
from vitmask.settings.keys import KNOWN_KEYS


def parse(key, value):
    section, _, name = key.partition(".")
    config = {"input": {"name": "native"}, "attention": {"name": "softcap"}}
    config[section] = config.get(section, {}) | {name: value} if name else value
    return Settings.parse(config)


def takes_a_number(key):
    section, _, name = key.partition(".")
    for number in (0, 1, 2, [1, 1, 1]):
        try:
            found = parse(key, number).plain()[section]
        except ConfigError:
            continue
        if repr(found[name] if name else found) in (repr(number), f"{number}.0", "[1.0, 1.0, 1.0]"):
            return True
    return False


def test_every_numeric_key_refuses_the_absurd():
    keys = [key for key in KNOWN_KEYS if not key.startswith("attention.") and takes_a_number(key)]
    assert {"seed", "data.workers", "data.std", "optim.lr", "trainer.devices"} < set(keys)
    for key in keys:
        for value in (10**40, 1e40, -2, float("nan"), float("inf"), True, [1e40] * 3, [True] * 3):
            if (key, value) not in [("trainer.fast_dev_run", True), ("data.classes", [1e40] * 3)]:  # names
                with pytest.raises(ConfigError, match=re.escape(key)):
                    parse(key, value)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.batch_size", 10**9, "at most 1,048,576"),
        ("model.depth", 10**6, "from 1 to 2,048"),
        ("model.depth", True, "whole number"),
        ("model.depth", 1.5, "whole number"),
        ("model.depths", [2, 2, 10**6, 2], "to 2,048"),
        ("model.patch_size", 0, "from 1 to 1,024"),
        ("model.drop_path_rate", 10, "from 0 to 1"),
        ("model.in_chans", 1, "should be 3"),
        ("model.stem_width", 10**9, "at most 10,000,000"),
        ("model.init_values", float("nan"), "a number"),
        ("attention.cap", True, "a number from 0"),
        ("attention.halve_heads", "no", "true or false"),
        ("attention.grid", [10**6, 7], "to 1,024"),
        ("optim.betas", [0.9, 95], "from 0 to 1"),
        ("optim.momentum", True, "from 0 to 1"),
        ("optim.min_lr", 0.01, "above optim.lr=0.001"),
        ("augment.rand_augment", "rand-m9-n1000000000", "n should be at most 100"),
        ("trainer.max_time", {"weeks": 1e30}, "not valid"),
    ],
)
def test_a_limit_is_stated(key, value, message):
    with pytest.raises(ConfigError, match=message):
        parse(key, value)


def test_real_settings_are_within_them():
    vit_22b = {"depth": 48, "embed_dim": 6144, "num_heads": 48, "patch_size": 14, "img_size": [448, 896]}
    Settings.parse({"model": vit_22b, "data": {"batch_size": 65_536}, "optim": {"eps": [None, 1e-3]}})
    Settings.parse({"model": {"_target_": "mine.build", "depth": "deep"}})
