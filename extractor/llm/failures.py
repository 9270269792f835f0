"""Read a provider's error and decide the response. Its text may echo the transcript, so none is kept."""

import re
from collections.abc import Mapping
from datetime import timedelta

from extractor.errors import ExtractorError, ModelError, PausedError, SetupError
from extractor.records import utc_now

_OVERFLOW = re.compile(
    r"reduce the length|context[ _](?:length|window|size)|prompt is too long|too large", re.I
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class RequestTooLargeError(ModelError):
    """Split the input; waiting never helps."""


class UnusableReplyError(ModelError):
    """Ask again."""


class OutOfRoomError(UnusableReplyError):
    """Ask again with a larger output allowance."""


class UnavailableError(ModelError):
    """The provider is down or full; try later."""


class RateLimitedError(UnavailableError):
    def __init__(self, wait: float, requests_per_minute: int | None) -> None:
        super().__init__("The provider's per-minute limit is used up.")
        self.wait = wait
        self.requests_per_minute = requests_per_minute


def seconds(text: str) -> float:
    """Read `7`, `577ms` or `1m26.4s`; 0 when it is none of these."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)", text)
    return sum(float(number) * _SECONDS[unit or "s"] for number, unit in parts)


def headers_of(error: BaseException) -> Mapping[str, str]:
    return getattr(getattr(error, "response", None), "headers", None) or {}


def interpret(error: Exception, model: str) -> ExtractorError:
    if isinstance(error, ExtractorError):
        return error
    status = getattr(error, "status_code", None) or getattr(
        getattr(error, "response", None), "status_code", None
    )
    if not isinstance(status, int):
        kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
        if re.search("Timeout|Connect|Transport", kinds):
            return UnavailableError(f"{model} could not be reached ({type(error).__name__}).")
        return ModelError(f"{model} raised {type(error).__name__}.")
    code, text = _code_and_text(error)
    label = f"HTTP {status} {code}".strip()
    if status in (401, 403):
        return SetupError(f"The provider refused the API key for {model} ({label}). Check the key.")
    if status in (402, 404) or code in ("model_decommissioned", "model_not_found", "insufficient_quota"):
        return SetupError(f"{model} is not available to this account ({label}). Choose another model.")
    if status == 413 or (status == 400 and _OVERFLOW.search(f"{code} {text}")):
        return RequestTooLargeError(f"The request is too large for {model} ({label}).")
    if status == 429:
        return _rate_limit(text, headers_of(error), model)
    if code == "json_validate_failed":
        return OutOfRoomError(f"the reply was not complete JSON ({label})")
    if code in ("tool_use_failed", "output_parse_failed"):
        return UnusableReplyError(f"the reply was malformed ({label})")
    if status in (408, 409, 498) or status >= 500:
        return UnavailableError(f"{model} is unavailable ({label}).")
    return ModelError(f"{model} refused the request ({label}).")


def _code_and_text(error: Exception) -> tuple[str, str]:
    body = getattr(error, "body", None)
    detail = body.get("error", body) if isinstance(body, dict) else None
    if not isinstance(detail, dict):
        return "", str(error)
    code = str(detail.get("code") or "")
    return code if re.fullmatch(r"\w{1,40}", code) else "", str(detail.get("message"))


def _rate_limit(text: str, headers: Mapping[str, str], model: str) -> ModelError:
    advised = re.search(r"try again in ([\d.hms]+[hms])", text)
    wait = seconds(advised[1] if advised else headers.get("retry-after", "")) or 5.0
    if re.search(r"per day|\b[TR]PD\b", text) or wait > 300:
        resume_at = utc_now() + timedelta(seconds=max(wait, seconds(headers.get("retry-after", ""))))
        return PausedError(
            f"The daily limit for {model} is used up. Come back at {resume_at:%Y-%m-%d %H:%M:%S} UTC.",
            resume_at,
        )
    per_minute = re.search(r"\(RPM\): Limit (\d+)", text)
    return RateLimitedError(wait, int(per_minute[1]) if per_minute else None)
