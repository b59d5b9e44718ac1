"""Keeps passwords, tokens and API keys out of all that is stored, sent or printed.

A secret is known by its name, as in `api_key` or `--hf-token`, by its place in a URL, or by its issuer's
prefix. Once seen, it is also hidden wherever else this process would write it, such as in an error.
"""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

REDACTED = "REDACTED"
REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
STAND_IN = re.compile(rf"\b{REDACTED}\b|{REFERENCE.pattern}")

_ISSUERS = (
    "access|account|api|app|auth|aws|bearer|bot|client|comet|github|gitlab|hf|hub|huggingface|kaggle|license|"
    "mlflow|neptune|oauth|openai|private|refresh|sas|secret|security|session|slack|subscription|wandb"
)
# How a name ends, and what its value must then look like. A ViT has tokens and keys of its own.
_SECRET_NAMES = {
    "pass(word|wd|phrase)s?|secrets?|credentials?|authorization|cookie|webhook(_url)?|amz_signature": ".+",
    f"^token|auth|({_ISSUERS})_?(token|key)": "(?![a-z]{1,5}$|True$|False$).+",
    "token|pass|pwd|sig|signature": r"(?![a-z_]+$|[<\[/])\S{8,}",
    "key": r"\S*?(?=[a-zA-Z]*\d)[a-zA-Z\d]{16}\S*",
}
_NO_SECRET = re.compile(rf"""{REDACTED}|\$\{{[\w.:]+(, ?(null|''|""))?\}}|null|None|VALUE|\?\?\?""")
_IN_TEXT = [
    re.compile(r"://[^\s/:@]*:(?!\d+/)(?P<secret>\S{1,512}?)@(?![^\s/,]*@)"),
    re.compile(r"https?://(?P<secret>[\w-]{20,})[@:]"),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"\b(?P<secret>(hf|gh[oprsu])_[a-zA-Z\d]{30,}|(github_pat_|glpat-|xox[abp]-)[\w-]{20,})"),
]
_NAMED_IN_TEXT = re.compile(  # name=value, {name:value}, 'name': 'value' or --name value
    r"""((?P<item>[{,] ?)|(?<![\w-])(?P<flag>--)?)(?P<name>[\w-]+)"""
    r"""(=|['"]: ?(?=['"])|(?(flag) |(?(item): ?|(?!))))"""
    r"""(?=['"]?(?P<secret>(?<=')[^']+|(?<=")[^"]+|\$\{[^}]*\}|[^\s'"&;,}\])]{1,4096}))"""
)
_seen: set[str] = set()


def redacted(value: Any) -> Any:
    """A copy of a text, a command's arguments or nested dicts and lists, with a stand-in for each secret.

    That is `${oc.env:NAME}` if a variable of the environment holds the secret, and otherwise `REDACTED`.
    """
    for name, text in os.environ.items():
        if _is_secret(name, text):
            _stand_in(text)
    _hide(value, "")  # the first pass finds the secrets, and the second their copies
    return _hide(value, "")


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without the keys that are secrets. It is the same whatever they were, and however given."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: kept for key, item in value.items() if (kept := strip(item)) != REDACTED}
        if isinstance(value, list):
            return list(map(strip, value))
        return STAND_IN.sub(REDACTED, value) if isinstance(value, str) else value

    return strip(redacted(config))


def _hide(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        holds_secrets = "_target_" not in value and _is_secret(name, "word")  # as `credentials` does
        return {key: _hide(item, name if holds_secrets else str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide_item(item, before, name) for before, item in zip([None, *value], value, strict=False)]
    if type(value) is int and _is_secret(name, "word"):
        return _stand_in(str(value))
    if not isinstance(value, str):
        return value
    scheme, rest = ("Bearer ", value[7:]) if value.startswith("Bearer ") else ("", value)
    return scheme + _stand_in(rest) if _is_secret(name, rest) else _hide_in_text(value)


def _hide_item(item: Any, before: Any, name: str) -> Any:
    """A list may be a command, in which a secret follows its flag, or is all that follows the `=`."""
    if isinstance(item, str) and not item.startswith("--") and re.fullmatch(r"--[\w.-]+", str(before)):
        return _hide(item, before)
    if isinstance(item, str) and (option := re.fullmatch(r"""([-+\w.]+)=(['"]?)(.+)\2""", item, re.DOTALL)):
        key, quote, text = option.groups()
        return f"{key}={quote}{_hide(text, key)}{quote}" if _is_secret(key, text) else _hide(item, name)
    return _hide(item, name)


def _hide_in_text(text: str) -> str:
    if os.path.isabs(text) and os.path.exists(text):  # a run must find its folders again
        return text
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, _stand_in(secret)) if secret in text else text
    for pattern in (*_IN_TEXT, _NAMED_IN_TEXT):
        pieces, done = [], 0
        for match in pattern.finditer(text):
            start, end = match.span("secret")
            if start >= done and _is_secret(match.groupdict().get("name", "secret"), match["secret"]):
                pieces += [text[done:start], _stand_in(match["secret"])]
                done = end
        text = "".join(pieces) + text[done:]
    return text


def _is_secret(name: str, text: str) -> bool:
    if not any(re.fullmatch(shape, text, re.DOTALL) for shape in _shapes_for(name)):
        return False
    return not _NO_SECRET.fullmatch(text) and not ("/" in text and os.path.exists(os.path.expanduser(text)))


@lru_cache(4096)
def _shapes_for(name: str) -> list[str]:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2].lstrip("+-")).lower()
    return [shape for ending, shape in _SECRET_NAMES.items() if re.search(rf"(^|_)({ending})$", words)]


def _stand_in(secret: str) -> str:
    if len(secret) >= 10 or (len(secret) >= 6 and not re.fullmatch(r"[a-z]+|[\d.]+", secret)):
        _seen.add(secret)  # a plain word would be hidden where it means something else
    holders = (name for name, text in os.environ.items() if text == secret and name.isidentifier())
    names = sorted(name for name in holders if len(secret) >= 6 or _shapes_for(name))  # or it may be chance
    return f"${{oc.env:{max(names, key=lambda name: _is_secret(name, secret))}}}" if names else REDACTED
