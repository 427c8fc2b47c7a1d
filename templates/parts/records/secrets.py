"""Keeping credentials out of all that a run prints and writes."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

HIDDEN = "***"
# In `scheme://user:password@host`, or a long token in the place of the user.
URL_PASSWORD = re.compile(
    r"(://[^/\s:@]*:(?!\d*/)|https?://(?=[\w-]{20,}@))([^\s'\"@]+(?:@[^/\s'\"@]*)*)@"
)


def without_passwords(value: Any) -> Any:
    """In any nesting of lists and dicts, the password of each URL is hidden."""
    if isinstance(value, dict):
        return {key: without_passwords(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_passwords, value))
    if isinstance(value, (str, os.PathLike)):
        return URL_PASSWORD.sub(rf"\1{HIDDEN}@", str(value))
    return value


def usable_flags(
    parser: argparse.ArgumentParser, given: argparse.Namespace, saved: dict[str, Any]
) -> dict[str, Any]:
    """A run's flags, but for those that it has saved without their secrets."""
    for name, value in saved.items():
        default = parser.get_default(name)
        pattern = ".*".join(map(re.escape, str(value).split(HIDDEN)))
        is_unknown = HIDDEN in str(value) and not re.fullmatch(pattern, str(default))
        if is_unknown and getattr(given, name, None) == default:
            parser.error(f"The run had {name} {value}. Give it with its secret.")
    return {name: value for name, value in saved.items() if HIDDEN not in str(value)}


class Secrets:
    """The values of credentials, of environment variables, and of passwords in URLs."""

    def __init__(
        self,
        flags: Mapping[str, Any],
        credentials: Sequence[str] = (),
        variables: Sequence[str] = (),
    ) -> None:
        self.credentials = credentials
        values = [flags[name] for name in credentials]
        values += [os.getenv(name) for name in variables]
        values += [match[2] for match in URL_PASSWORD.finditer(str(dict(flags)))]
        self.values = sorted(map(str, filter(None, values)), key=len, reverse=True)

    def public(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        named = flags.items()
        return {k: self.hidden(v) for k, v in named if k not in self.credentials}

    def hidden(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.hidden(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.hidden, value))
        if isinstance(value, bytes):
            text = self.hidden(value.decode(errors="surrogateescape"))
            return text.encode(errors="surrogateescape")
        if not isinstance(value, (str, os.PathLike)):
            return value
        text = without_passwords(value)
        for secret in self.values:
            if len(secret) >= 6:
                text = text.replace(secret, HIDDEN)
            else:  # Within other text, one so short would be there by chance.
                text = re.sub(rf"(^|=){re.escape(secret)}$", rf"\1{HIDDEN}", text)
        return text


class DiscreetStream:
    """Stands in for stdout or stderr, so that no print or traceback shows a secret."""

    def __init__(self, stream: Any, hide: Callable[[str], str]) -> None:
        self.stream = stream
        self.hide = hide

    def write(self, text: str) -> Any:
        return self.stream.write(self.hide(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def hidden_in_output(hide: Callable[[str], str]) -> Iterator[None]:
    sys.stdout = out = DiscreetStream(sys.stdout, hide)
    sys.stderr = err = DiscreetStream(sys.stderr, hide)
    yield  # After an error they stay, since its traceback is still to come.
    sys.stdout = out.stream
    sys.stderr = err.stream


def require_environment(names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in os.environ]:
        sys.exit(
            f"Set the environment variables that the spec reads: {', '.join(missing)}."
        )
