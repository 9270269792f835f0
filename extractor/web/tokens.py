"""Tokens, and the signed cookie that stands for one in a browser."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from extractor.errors import SetupError

COOKIE = "episodes_session"
SESSION = timedelta(hours=12)
MAKE_ONE = "Make one with `openssl rand -hex 24`."

_SECRET = re.compile(r"[A-Za-z0-9._~+/=-]{16,}")
_SESSION = re.compile(r"([0-9]{1,12})\.([0-9a-f]{64})")


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)
    scope: str | None
    """None opens every scope."""

    def session(self, now: datetime) -> str:
        """Browsers send a cookie to every port of a host, so it must not hold the secret."""
        ends = str(int((now + SESSION).timestamp()))
        return f"{ends}.{self.signature(ends)}"

    def signature(self, text: str) -> str:
        return hmac.new(self.secret.encode(), f"session {text}".encode(), "sha256").hexdigest()


class Tokens:
    """With none, the server is open to whoever can reach it."""

    def __init__(self, entries: Sequence[str] = ()) -> None:
        self._tokens = [_parse(entry, number) for number, entry in enumerate(entries, 1)]
        if len({token.secret for token in self._tokens}) < len(self._tokens):
            raise SetupError("Two tokens have the same secret. Give each its own.")

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def with_secret(self, secret: str) -> Token | None:
        # Hashed first and compared with all, so that the time shows neither a length nor a position.
        given = _hashed(secret)
        matches = [token for token in self._tokens if hmac.compare_digest(_hashed(token.secret), given)]
        return matches[0] if matches else None

    def with_session(self, cookie: str, now: datetime) -> Token | None:
        parts = _SESSION.fullmatch(cookie)
        if not parts or int(parts[1]) <= now.timestamp():
            return None
        matches = [t for t in self._tokens if hmac.compare_digest(t.signature(parts[1]), parts[2])]
        return matches[0] if matches else None


def _parse(entry: str, number: int) -> Token:
    secret, is_limited, scope = entry.partition(":")
    if not _SECRET.fullmatch(secret):
        raise SetupError(f"Token {number} needs 16 or more letters, digits or ._~+/=- characters. {MAKE_ONE}")
    # As when a shell variable is unset: taking it for no limit would open every scope.
    if is_limited and (not scope or scope != scope.strip()):
        raise SetupError(f"Token {number} has no scope right after its colon. Write SECRET or SECRET:SCOPE.")
    return Token(secret, scope or None)


def _hashed(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
