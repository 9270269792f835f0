"""Read a provider's error: which of our failures it is, and what of its explanation is safe to show."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from extractor.errors import ExtractorError, ModelError, PausedError, SetupError
from extractor.llm import failures
from extractor.records import utc_now
from extractor.text.strings import shorten
from extractor.text.words import STOP_WORDS

USUAL_WAIT_SECONDS = 5.0
LONGEST_WAIT_SECONDS = 300
UNSTATED_PAUSE = timedelta(hours=1)
"""How long to stay away from a daily limit when the provider does not say when it ends."""
LONGEST_EXPLANATION = 200

# Clients that hide the HTTP status raise these classes of `langchain_core.exceptions`.
_STANDARD_STATUSES = {
    "ModelAuthenticationError": 401,
    "ModelPermissionDeniedError": 403,
    "ModelNotFoundError": 404,
    "ModelRateLimitError": 429,
    "ModelAPIError": 500,
    "ModelInvalidRequestError": 400,
}
_NO_MONEY_CODES = re.compile(r"blocked_api_access|insufficient_quota|billing|organization_restricted")
_NO_MONEY = re.compile(r"[^\"'`:]{0,40}(credit balance|API usage limits|spend(ing)? limit)", re.I)
_WRONG_KEY = re.compile(r"API key (?:not valid|expired)")
_NO_MODEL = re.compile(
    r"(?:The provided )?model identifier is invalid|Invocation of model ID \S+ with on-demand"
)
_DAILY = re.compile(r"(?i:per.?day)|\b[TR]PD\b")
_OVERFLOW = re.compile(
    r"reduce the length|context[ _](?:length|window|size|limit)|prompt is too long|too large", re.I
)
_ALLOWANCE = re.compile(r"output tokens per minute|^`?max_(?:completion_|output_)?tokens", re.I)
_FORM = re.compile(r"response_format|json.schema|output_config|tool.choice|\btools\b|tool call", re.I)
_UNREACHABLE = re.compile(r"Timeout|Connect|Transport|IncompleteStream")
# The errors of botocore and google-auth when they cannot get or renew credentials.
_NO_CREDENTIALS = re.compile(r"Credential|TokenRetrieval|NoAuthToken|SSOError|LoginError|RefreshError")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

_GAP = "…"
# The words of errors stay even when the conversation has them too. They say nothing about a person.
_PLAIN_WORDS = STOP_WORDS | frozenset(
    """
    account additional allowed api argument array call calling cannot characters choice content disabled
    empty enabled error exceeds expected failed false field filter flagged format found function input
    invalid json least length limit long many match maximum message messages minimum missing model models
    null object output parameter policy prompt properties property provided reasoning request required
    response schema set size strict string support supported system temperature text thinking token tokens
    tool tools true type unknown unsupported usage use used valid value
    """.split()
)
# A quotation, unless it is one word such as 'temperature'; or the start of JSON.
_QUOTATION = re.compile(r"""(?<!\w)(["'`“‘])(?![\w.\[\]/$-]{1,60}["'`”’])|\{""")
_WORD = re.compile(r"[^\W_]+(?:_[^\W_]+)*")


@dataclass(frozen=True)
class Refusal:
    """An HTTP error, whichever client raised it or whichever batch it came in."""

    status: int
    code: str = ""
    text: str = ""
    """The provider's own words, which may echo the transcript."""
    parameter: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    details: str = ""
    """Google's list of reasons and quotas, or the reply that Groq could not accept. Never shown."""

    @classmethod
    def from_body(cls, status: int, body: object, headers: Mapping[str, str]) -> "Refusal":
        error = body.get("error", body) if isinstance(body, dict) else body
        if not isinstance(error, dict):
            return cls(status, text=str(error or ""), headers=headers)
        codes = (_identifier(error.get(name)) for name in ("code", "type", "status"))
        code = next((code for code in codes if code not in ("", "invalid_request_error")), "")
        details = str(error.get("details") or error.get("failed_generation") or "")
        text = str(error.get("message") or "")
        return cls(status, code, text, _identifier(error.get("param")), headers, details)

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
    if any(map(_NO_CREDENTIALS.search, kinds)):
        return failures.AccountError(f"{model} has no valid credentials ({kinds[0]}). Sign in again.")
    if any(map(_UNREACHABLE.search, kinds)):
        return failures.UnavailableError(f"{model} could not be reached ({kinds[0]}).")
    if "ModelRefusalError" in kinds or "ContentFilterFinishReasonError" in kinds:
        return failures.RefusedError(f"{model} or its provider's content filter declined this conversation.")
    if isinstance(error, TypeError) and "authentication" in str(error):
        return SetupError(f"{model} needs a key. Set its provider's variable, such as ANTHROPIC_API_KEY.")
    return ModelError(f"{model} raised {kinds[0]}.")


def refusal_in(error: BaseException) -> Refusal | None:
    """The HTTP error that a client's exception stands for, if it stands for one."""
    kinds = [kind.__name__ for kind in type(error).__mro__]
    if "ContextOverflowError" in kinds:
        return Refusal(400, "context_length_exceeded")
    response = getattr(error, "response", None)
    if isinstance(response, dict) and (reply := response.get("ResponseMetadata")):  # botocore
        described = {name.lower(): value for name, value in response.get("Error", {}).items()}
        return Refusal.from_body(reply.get("HTTPStatusCode", 500), described, reply.get("HTTPHeaders", {}))
    stated = getattr(error, "status_code", None) or getattr(response, "status_code", None)
    if stated == -1:  # Ollama failed in the middle of a reply.
        return Refusal(500)
    if not (isinstance(stated, int) and stated >= 400):
        stated = next(filter(None, map(_STANDARD_STATUSES.get, kinds)), None)
        # LangChain's Gemini client keeps the details only in the error that it wraps.
        if error.__cause__ and (wrapped := refusal_in(error.__cause__)):
            return wrapped
    body = next(filter(None, (getattr(error, name, None) for name in ("body", "error", "details"))), error)
    return Refusal.from_body(stated, body, headers_of(error)) if stated else None


def diagnose(refusal: Refusal, model: str, sent: str | None) -> ExtractorError:
    # These errors quote the model's reply, so they are settled by code before any text is searched.
    if refusal.code == "json_validate_failed":
        return _undecoded(refusal)
    if refusal.code in ("tool_use_failed", "output_parse_failed"):
        return failures.UnusableReplyError(f"the reply was malformed ({refusal.label})")
    if failure := _account_problem(refusal, model) or _size_problem(refusal, model):
        return failure
    if refusal.status == 429:
        return _rate_limit(refusal, model)
    if refusal.status in (408, 409, 422, 424, 498, 499) or refusal.status >= 500:
        return failures.UnavailableError(f"{model} is unavailable ({refusal.label}).")
    return _bad_request(refusal, model, sent)


def _undecoded(refusal: Refusal) -> ModelError:
    """Groq gives one code to a reply that was cut off and to one that was whole but missed the schema."""
    if "max completion tokens" in refusal.details:
        return failures.OutOfRoomError(f"the reply was cut off at the output limit ({refusal.label})")
    if "expected schema" in refusal.text:
        return failures.SchemaMissError(f"The reply did not follow the schema ({refusal.label}).", True)
    return failures.InvalidJsonError(f"the reply was not complete JSON ({refusal.label})")


def _account_problem(refusal: Refusal, model: str) -> SetupError | None:
    is_gone = refusal.code in ("model_decommissioned", "model_not_found") or _NO_MODEL.match(refusal.text)
    if refusal.status == 402 or _NO_MONEY_CODES.search(refusal.code) or _NO_MONEY.match(refusal.text):
        cause = f"The account for {model} is out of credit or over its spending limit"
        advice = "Check its billing at the provider."
    elif refusal.code.startswith("ExpiredToken"):
        cause = f"The credentials for {model} have expired"
        advice = "Sign in again."
    elif refusal.status in (401, 403) or _WRONG_KEY.match(refusal.text):
        cause = f"The provider refused the API key for {model}"
        advice = "Check the key, and what it is allowed to use."
    elif refusal.status == 404 or is_gone:
        name = model.removeprefix("ollama:")
        cause = f"{model} is not available to this account"
        advice = "Choose another model." if name == model else f"Run `ollama pull {name}`."
    else:
        return None
    return failures.AccountError(f"{cause} ({refusal.label}). {advice}")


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
    advised = re.search(r"(?:try again|retry) in ([\d.hms]+[hms])", refusal.text)
    retry_after = seconds(refusal.headers.get("retry-after", ""))
    wait = (seconds(advised[1]) if advised else retry_after) or USUAL_WAIT_SECONDS
    if _DAILY.search(f"{refusal.text} {refusal.details}") or wait > LONGEST_WAIT_SECONDS:
        # Google's "retry in" counts to the next minute, even when the day's quota is used up.
        is_stated = retry_after or "try again in" in refusal.text
        resume_at = utc_now() + (timedelta(seconds=max(wait, retry_after)) if is_stated else UNSTATED_PAUSE)
        message = f"The daily limit for {model} is used up. Come back at {resume_at:%Y-%m-%d %H:%M:%S} UTC."
        return PausedError(message, resume_at)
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
    return value if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]{1,40}", value) else ""


def without_echo(explanation: str, sent: str) -> str:
    """The explanation's first line up to any quotation, with ids and the request's own words masked.

    If the request names Ottoline, "Invalid content: Ottoline" becomes "Invalid content: …".
    """
    line = explanation.strip().partition("\n")[0][: LONGEST_EXPLANATION * 2]
    if quotation := _QUOTATION.search(line):
        line = line[: quotation.start()] + _GAP
    sent = sent.casefold()

    def checked(found: re.Match[str]) -> str:
        word = found[0].casefold()
        is_safe = word in _PLAIN_WORDS or (re.fullmatch(r"[a-z_]{1,30}|\d{1,7}", word) and word not in sent)
        return found[0] if is_safe else _GAP

    masked = re.sub(rf"{_GAP}(?:\W*{_GAP})+", _GAP, _WORD.sub(checked, line))
    return shorten(masked, LONGEST_EXPLANATION) if _WORD.search(masked) else ""
