"""Read a provider's error and decide which of our failures it is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from extractor.errors import ExtractorError, ModelError, PausedError, SetupError
from extractor.llm import failures
from extractor.llm.echoes import without_echo
from extractor.records import utc_now

USUAL_WAIT_SECONDS = 5.0
LONGEST_WAIT_SECONDS = 300

# Clients that hide the HTTP status raise these classes of `langchain_core.exceptions`.
_STANDARD_STATUSES = {
    "ContextOverflowError": 413,
    "ModelAuthenticationError": 401,
    "ModelPermissionDeniedError": 403,
    "ModelNotFoundError": 404,
    "ModelRateLimitError": 429,
    "ModelAPIError": 500,
    "ModelInvalidRequestError": 400,
}
_NO_MONEY_CODES = re.compile(r"blocked_api_access|insufficient_quota|billing|organization_restricted")
_NO_MONEY = re.compile(r"[^\"'`:]{0,40}(credit balance|API usage limits|spend(ing)? limit)", re.I)
_OVERFLOW = re.compile(
    r"reduce the length|context[ _](?:length|window|size|limit)|prompt is too long|too large", re.I
)
_ALLOWANCE = re.compile(r"output tokens per minute|^`?max_(?:completion_|output_)?tokens", re.I)
_FORM = re.compile(r"response_format|json.schema|output_config|tool.choice|\btools\b|tool call", re.I)
_UNREACHABLE = re.compile(r"Timeout|Connect|Transport|IncompleteStream")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Refusal:
    """An HTTP error, whichever client raised it or whichever batch it came in."""

    status: int
    code: str = ""
    text: str = ""
    """The provider's own words, which may echo the transcript."""
    parameter: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_body(cls, status: int, body: object, headers: Mapping[str, str]) -> "Refusal":
        detail = body.get("error", body) if isinstance(body, dict) else body
        if not isinstance(detail, dict):
            return cls(status, text=str(detail or ""), headers=headers)
        code = _identifier(detail.get("code")) or _identifier(detail.get("type"))
        code = "" if code == "invalid_request_error" else code
        return cls(status, code, str(detail.get("message") or ""), _identifier(detail.get("param")), headers)

    @property
    def label(self) -> str:
        return f"HTTP {self.status} {self.code}".strip()


def seconds(text: str) -> float:
    """Read `7`, `577ms` or `1m26.4s`; 0 when it is none of these."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)", text)
    return sum(float(number) * _SECONDS[unit or "s"] for number, unit in parts)


def headers_of(error: BaseException) -> Mapping[str, str]:
    return getattr(getattr(error, "response", None), "headers", None) or {}


def interpret(error: Exception, model: str, sent: str | None) -> ExtractorError:
    """Turn any client's error into one of ours.

    The provider's words are shown only if `sent`, the request's text, is there to check them against.
    """
    if isinstance(error, ExtractorError):
        return error
    if refusal := refusal_in(error):
        return diagnose(refusal, model, sent)
    kinds = [kind.__name__ for kind in type(error).__mro__]
    if any(map(_UNREACHABLE.search, kinds)):
        return failures.UnavailableError(f"{model} could not be reached ({kinds[0]}).")
    if "ModelRefusalError" in kinds or "ContentFilterFinishReasonError" in kinds:
        return failures.RefusedError(f"{model} or its provider's content filter declined this conversation.")
    if isinstance(error, TypeError) and "authentication" in str(error):
        return SetupError(f"{model} needs a key. Set its provider's variable, such as ANTHROPIC_API_KEY.")
    return ModelError(f"{model} raised {kinds[0]}.")


def refusal_in(error: Exception) -> Refusal | None:
    standard = (_STANDARD_STATUSES.get(kind.__name__) for kind in type(error).__mro__)
    response = getattr(error, "response", None)
    statuses = (getattr(error, "status_code", None), getattr(response, "status_code", None), *standard)
    status = next((status for status in statuses if isinstance(status, int) and status >= 400), None)
    if status is None:
        # Ollama reports a failure in the middle of a reply with the status -1.
        return Refusal(500) if statuses[0] == -1 else None
    if any(kind.__name__ == "ContextOverflowError" for kind in type(error).__mro__):
        return Refusal(status, "context_length_exceeded")
    body = getattr(error, "body", None) or getattr(error, "error", None) or str(error)
    return Refusal.from_body(status, body, headers_of(error))


def diagnose(refusal: Refusal, model: str, sent: str | None) -> ExtractorError:
    # These errors quote the model's reply, so they are settled by code before any text is searched.
    if refusal.code == "json_validate_failed":
        return failures.OutOfRoomError(f"the reply was not complete JSON ({refusal.label})")
    if refusal.code in ("tool_use_failed", "output_parse_failed"):
        return failures.UnusableReplyError(f"the reply was malformed ({refusal.label})")
    if failure := _account_problem(refusal, model) or _size_problem(refusal, model):
        return failure
    if refusal.status == 429:
        return _rate_limit(refusal, model)
    if refusal.status in (408, 409, 422, 424, 498, 499) or refusal.status >= 500:
        return failures.UnavailableError(f"{model} is unavailable ({refusal.label}).")
    return _bad_request(refusal, model, sent)


def _account_problem(refusal: Refusal, model: str) -> SetupError | None:
    label = refusal.label
    if refusal.status == 402 or _NO_MONEY_CODES.search(refusal.code) or _NO_MONEY.match(refusal.text):
        return failures.AccountError(
            f"The account for {model} is out of credit or over its spending limit ({label}). "
            "Check its billing at the provider."
        )
    if refusal.status == 401:
        return failures.AccountError(
            f"The provider refused the API key for {model} ({label}). Check the key."
        )
    if refusal.status == 403:
        return failures.AccountError(
            f"The provider refused the API key for {model} ({label}). Check what the key is allowed to use."
        )
    if refusal.status == 404 or refusal.code in ("model_decommissioned", "model_not_found"):
        name = model.removeprefix("ollama:")
        advice = "Choose another model." if name == model else f"Run `ollama pull {name}`."
        return failures.AccountError(f"{model} is not available to this account ({label}). {advice}")
    return None


def _size_problem(refusal: Refusal, model: str) -> ModelError | None:
    text = refusal.text
    is_too_large = (
        refusal.status == 413
        or (refusal.status == 429 and "too large" in text)
        or (refusal.status == 400 and _OVERFLOW.search(f"{refusal.code} {text}"))
    )
    stated = re.search(r"(?:Limit|at most|equal to|>) `?(\d+)", text)
    limit = int(stated[1]) if stated else None
    if _ALLOWANCE.search(text) and (is_too_large or (refusal.status == 400 and limit)):
        message = f"The output allowance is too large for {model} ({refusal.label})."
        return failures.AllowanceTooLargeError(message, limit)
    if is_too_large:
        message = f"The request is too large for {model} ({refusal.label})."
        return failures.RequestTooLargeError(message, limit if "tokens per min" in text else None)
    return None


def _rate_limit(refusal: Refusal, model: str) -> ModelError:
    advised = re.search(r"try again in ([\d.hms]+[hms])", refusal.text)
    retry_after = seconds(refusal.headers.get("retry-after", ""))
    wait = (seconds(advised[1]) if advised else retry_after) or USUAL_WAIT_SECONDS
    if re.search(r"per day|\b[TR]PD\b", refusal.text) or wait > LONGEST_WAIT_SECONDS:
        resume_at = utc_now() + timedelta(seconds=max(wait, retry_after))
        return PausedError(
            f"The daily limit for {model} is used up. Come back at {resume_at:%Y-%m-%d %H:%M:%S} UTC.",
            resume_at,
        )
    per_minute = re.search(r"\(RPM\): Limit (\d+)", refusal.text)
    message = f"The per-minute limit for {model} is used up ({refusal.label})."
    return failures.RateLimitedError(message, wait, int(per_minute[1]) if per_minute else None)


def _bad_request(refusal: Refusal, model: str, sent: str | None) -> ExtractorError:
    cause = "" if sent is None else without_echo(refusal.text, sent)
    message = f"{model} refused the request ({refusal.label})" + (f": {cause}" if cause else ".")
    if refusal.parameter == "temperature" or re.search(r"^(\w+ \w+: )?\W?temperature", refusal.text):
        return failures.TemperatureError(f"{message} Make the chat model without a temperature.")
    if re.search(r"content_policy|content_filter|invalid_prompt", refusal.code):
        return failures.RefusedError(message)
    return failures.BadRequestError(message, bool(_FORM.search(f"{refusal.parameter} {refusal.text}")))


def _identifier(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[a-z_]{1,40}", value) else ""
