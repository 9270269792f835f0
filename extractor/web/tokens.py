"""Tokens, and the signed cookie that stands for one in a browser."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from extractor.errors import SetupError

COOKIE = "episodes_session"
SESSION = timedelta(hours=12)
MAKE_ONE = "Make one with `openssl rand -hex 24`."

_SECRET = re.compile(r"[A-Za-z0-9._~+/=-]{16,}")
_SESSION = re.compile(r"(([0-9]{1,10})\.[0-9a-f]{32})\.([0-9a-f]{64})")
_READ_ONLY = "read:"


@dataclass(frozen=True)
class Token:
    """A secret, and what it opens."""

    secret: str = field(repr=False)
    scope: str | None
    """None opens every scope."""
    is_read_only: bool = False

    def session(self, now: datetime) -> str:
        """A new session's cookie. Browsers send it to every port of a host, so it holds no secret."""
        name = f"{int((now + SESSION).timestamp())}.{secrets.token_hex(16)}"
        return f"{name}.{self.signature(name)}"

    def signature(self, text: str) -> str:
        return hmac.new(self.secret.encode(), f"session {text}".encode(), "sha256").hexdigest()


@dataclass(frozen=True)
class Session:
    """One sign-in in one browser."""

    token: Token
    digest: str
    """Names it in the db once it is signed out. The cookie cannot be made from it."""
    expires_at: datetime


class Tokens:
    """The server's tokens. With none, it is open to whoever can reach it."""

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

    def session_of(self, cookie: str, now: datetime) -> Session | None:
        """The session of a valid cookie. The caller has yet to check that it was not signed out."""
        parts = _SESSION.fullmatch(cookie)
        if not parts or int(parts[2]) <= now.timestamp():
            return None
        name, ends, signature = parts.groups()
        matches = [token for token in self._tokens if hmac.compare_digest(token.signature(name), signature)]
        expires_at = datetime.fromtimestamp(int(ends), UTC)
        return Session(matches[0], _hashed(cookie).hex(), expires_at) if matches else None


def _parse(entry: str, number: int) -> Token:
    secret, is_limited, scope = entry.removeprefix(_READ_ONLY).partition(":")
    if not _SECRET.fullmatch(secret):
        raise SetupError(f"Token {number} needs 16 or more letters, digits or ._~+/=- characters. {MAKE_ONE}")
    # An unset shell variable gives `SECRET:`. Taking that for no limit would open every scope.
    if is_limited and (not scope or scope != scope.strip()):
        raise SetupError(f"Token {number} has no scope right after its colon. Write SECRET or SECRET:SCOPE.")
    return Token(secret, scope or None, is_read_only=entry.startswith(_READ_ONLY))


def _hashed(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
