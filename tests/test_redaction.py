"""What counts as a secret, and what stands in for it."""

import os

import pytest

from vitmask import redaction
from vitmask.redaction import redacted, without_secrets
from vitmask.settings.keys import DEFAULTS

SECRET = "Zq81xPl0vT7mK2wRa9"


@pytest.fixture(autouse=True)
def _nothing_seen(monkeypatch):
    monkeypatch.setattr(redaction, "_seen", set())


@pytest.mark.parametrize(
    "name",
    [
        *["token", "api_key", "apiKey", "X-Api-Key", "hf_token", "use_auth_token", "password", "db_password"],
        *["client_secret", "aws_secret_access_key", "Authorization", "lab_token", "key", "webhook_url"],
    ],
)
def test_a_secret_is_known_by_its_name(name):
    assert redacted({"t": {name: SECRET, "lr": 0.1}}) == {"t": {name: "REDACTED", "lr": 0.1}}


@pytest.mark.parametrize(
    "text",
    [
        "https://me:{}@host/path?x=1",
        "s3://me:{}@bucket,s3://you@other",
        "https://host/file?token={}&part=2",
        "https://host/file?X-Amz-Signature={}",
        "model.token={} is not valid",
        "logger.t={{api_key:{},name:x}}",
        "KeyError in {{'password': '{}', 'user': 'me'}}",
        "curl -H 'Authorization: Bearer {}' --retry 2",
        "train.py --hf-token {} --lr 1",
    ],
)
def test_a_secret_is_found_in_a_text(text):
    assert redacted(text.format(SECRET)) == text.format("REDACTED")
    assert redacted(text.format("REDACTED")) == text.format("REDACTED")


@pytest.mark.parametrize("password", ["abc", "p@ss:rd", "p/w+rd", "12345x"])
def test_any_password_of_a_url(password):
    assert redacted(f"https://me:{password}@host:80/a@b") == "https://me:REDACTED@host:80/a@b"


def test_a_command():
    command = [
        "--hf-token",
        "X",
        "--token=a b,c",
        "+m.password='a b'",
        "--class-token",
        "True",
        "--auth",
        "--x",
    ]
    hidden = ["--hf-token", "REDACTED", "--token=REDACTED", "+m.password='REDACTED'"]
    assert redacted(command) == [*hidden, *command[4:]]


def test_numbers_and_sections_can_be_secrets():
    config = {"password": 1234, "credentials": {"db": "abc"}, "secret": {"_target_": "mine.Callback"}}
    assert redacted(config) == config | {"password": "REDACTED", "credentials": {"db": "REDACTED"}}


def test_harmless_settings_stay(tmp_path):
    config = DEFAULTS | {
        "class_token": True,
        "reg_tokens": 4,
        "no_embed_class": True,
        "max_tokens": "196",
        "global_pool": "token",
        "token": "cls",
        "pool_token": "attention_weighted",
        "mask_token": "<|endoftext|>",
        "pad_token": 0,
        "use_auth_token": False,
        "tokenizer": "bert-base-uncased",
        "label_key": "annotations.level_2",
        "weights_key": "IMAGENET1K_V2",
        "api_key": None,
        "fn": "mine.token:Mixer",
        "credentials": str(tmp_path),
        "urls": ["http://host:8080/a@b", "hf://datasets/a/b@main", "git@host:a/b.git", "ssh://git@host/a"],
        "error": "Unexpected token: blocks.0 has key=value, and model.class_token=false.",
    }
    assert redacted(config) == config == without_secrets(config)


def test_copies_of_a_secret_are_hidden_too():
    record = {"error": f"401 for {SECRET}", "config": {"token": SECRET, "password": "train"}, "kind": "train"}
    assert redacted(record) | {"config": 0} == {"error": "401 for REDACTED", "config": 0, "kind": "train"}
    assert redacted(f"later, {SECRET}") == "later, REDACTED"


def test_the_variable_that_holds_a_secret_stands_in_for_it(monkeypatch):
    config = {"api_key": SECRET, "url": f"https://me:{SECRET}@host", "authorization": f"Bearer {SECRET}"}
    typed = without_secrets(config)
    assert typed == {"url": "https://me:REDACTED@host", "authorization": "Bearer REDACTED"}
    monkeypatch.setitem(os.environ, "MINE", SECRET)
    stored = redacted(config)
    assert stored == {key: text.replace(SECRET, "${oc.env:MINE}") for key, text in config.items()}
    assert redacted(stored) == stored
    assert without_secrets(stored) == typed


def test_a_secret_of_the_environment_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setitem(os.environ, "LAB_TOKEN", SECRET)
    assert redacted({"anything": SECRET}) == {"anything": "${oc.env:LAB_TOKEN}"}
