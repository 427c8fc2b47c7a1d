"""Keeping credentials out of all that a run prints and writes."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN = "***"
URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s'\"]+)@")


def without_passwords(value: Any) -> Any:
    """In any nesting of lists and dicts, the password of each URL is hidden."""
    return Secrets({}).hidden(value)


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
        text = URL_PASSWORD.sub(rf"\1{HIDDEN}@", str(value))
        for secret in self.values:
            if len(secret) >= 6:
                text = text.replace(secret, HIDDEN)
            else:  # Within other text, one so short would be there by chance.
                text = re.sub(rf"(^|=){re.escape(secret)}$", rf"\1{HIDDEN}", text)
        return text
