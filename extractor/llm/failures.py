"""What can go wrong with a call, sorted by the right response. No message holds transcript text."""

from extractor.errors import ModelError, SetupError


class MendableError(SetupError):
    """A set-up problem that can be mended without a restart, so a worker halts and later tries again."""


class AccountError(MendableError):
    """The key was refused, the money is gone, or the account has no such model."""


class TemperatureError(SetupError):
    """The model takes no temperature."""


class RefusedError(ModelError):
    """The provider will not answer this request."""


class BadRequestError(RefusedError):
    """The provider calls the request invalid. It may accept it in another form."""

    def __init__(self, message: str, names_the_form: bool = False) -> None:
        super().__init__(message)
        self.names_the_form = names_the_form


class SchemaMissError(BadRequestError):
    """The provider's strict decoding gave JSON that misses the schema, so ask in another form."""


class RequestTooLargeError(ModelError):
    """The request is too large, so split it. `limit` is the most tokens allowed, if the provider said."""

    def __init__(self, message: str, limit: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit


class AllowanceTooLargeError(RequestTooLargeError):
    """The output allowance is more than the provider permits, so ask with a smaller one."""


class UnusableReplyError(ModelError):
    """The reply cannot be read as an answer, so ask again."""


class OutOfRoomError(UnusableReplyError):
    """The reply was cut off, so ask again with a larger output allowance."""


class InvalidJsonError(OutOfRoomError):
    """Strict decoding failed, with no cause given. If more room does not help, ask in another form."""


class UnavailableError(ModelError):
    """The provider is down or full; try later."""


class DeadlineError(UnavailableError):
    """The reply took too long. The provider may bill it all the same."""


class RateLimitedError(UnavailableError):
    """A per-minute limit is used up, so try again in `wait` seconds."""

    def __init__(self, message: str, wait: float, requests_per_minute: int | None = None) -> None:
        super().__init__(message)
        self.wait = wait
        self.requests_per_minute = requests_per_minute
