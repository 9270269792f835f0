"""What a model can do. Code outside this package asks a profile, and never looks at a model's name."""

from dataclasses import dataclass

DEFAULT_MODEL = "groq:openai/gpt-oss-120b"
VERBATIM = "verbatim"
LOCAL = "local"


@dataclass(frozen=True)
class Profile:
    """The defaults describe a capable hosted model."""

    writes_prose: bool = True
    """False for `verbatim`, which makes no call."""
    is_small: bool = False
    """It gets a shorter transcript, a simpler prompt and one case at a time."""
    is_trusted: bool = True
    """Its judgement of an outcome stands."""
    has_tools: bool = True
    decodes_json_schema: bool = False
    takes_output_limit: bool = False
    largest_request: int = 32_000
    """In tokens. Models read more than this, but what they write about it gets vaguer."""
    output_room: int = 2_000
    concurrency: int = 16
