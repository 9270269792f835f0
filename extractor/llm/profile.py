"""What a model can do. Code outside this package asks a profile, and never looks at a model's name."""

from dataclasses import dataclass

DEFAULT_MODEL = "groq:openai/gpt-oss-120b"
VERBATIM = "verbatim"
LOCAL = "local"


@dataclass(frozen=True)
class Profile:
    """A model's abilities and limits. The defaults describe a capable hosted model."""

    writes_prose: bool = True
    """False for `verbatim`, which makes no call."""
    is_small: bool = False
    """It gets a shorter transcript, a simpler prompt and one case at a time."""
    can_judge: bool = True
    """Asked plainly, it tells success from failure better than chance."""
    has_tools: bool = True
    forces_tools: bool = True
    """It can be told that it must call a tool."""
    decodes_json_schema: bool = False
    hides_json_schema: bool = False
    """The schema constrains what it writes but is not shown to it, so the prompt has to."""
    takes_output_limit: bool = False
    """Each call may carry `max_tokens`. Other models get the limit through a setting of their own."""
    largest_request: int = 32_000
    """In tokens. Models read more than this, but what they write about it gets vaguer."""
    output_room: int = 2_000
    """The usual output allowance, in tokens."""
    concurrency: int = 16
    deadline: float | None = None
    """The seconds that one call may take in all. None is for a model that runs in this process."""
