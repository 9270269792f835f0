"""Load the chat model that a name stands for, and say what it can do.

Every provider's quirk is here. Other code asks a `Profile`, and never looks at a model's name.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from extractor.errors import SetupError
from extractor.llm.failures import BadRequestError
from extractor.llm.pacing import note_response
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage
    from langchain_core.runnables import Runnable

DEFAULT_MODEL = "groq:openai/gpt-oss-120b"
VERBATIM = "verbatim"
LOCAL = "local"
OLLAMA_CONTEXT = 16_384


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
    largest_request: int = 32_000
    """In tokens. Models read more than this, but what they write about it gets vaguer."""
    output_room: int = 2_000
    """The usual output allowance, in tokens."""
    concurrency: int = 16
    deadline: float | None = None
    """The seconds that one call may take in all. None is for a model that runs in this process."""


# These models think before they write, and that comes out of the output allowance.
_REASONING = Profile(output_room=4_000, deadline=180)
_PROFILES = {
    "groq": Profile(deadline=90),
    **dict.fromkeys(("openai", "azure", "anthropic", "bedrock", "google_genai"), _REASONING),
    LOCAL: Profile(
        is_small=True,
        has_tools=False,
        decodes_json_schema=True,
        largest_request=3_500,
        output_room=512,
        concurrency=1,
    ),
    # A quarter of the context is left spare, because Ollama silently cuts a request that does not fit.
    "ollama": Profile(
        decodes_json_schema=True,
        hides_json_schema=True,
        largest_request=OLLAMA_CONTEXT * 3 // 4,
        concurrency=2,
        deadline=900,
    ),
}
_OTHER = Profile(deadline=600)
# A provider is called one thing in a model's name, and another by its chat model.
_SAME_PROVIDER = {"azure_openai": "azure", "bedrock_converse": "bedrock", "amazon_bedrock": "bedrock"}
_SDKS = {"openai": "openai", "azure": "openai", "anthropic": "anthropic"}
_OUTPUT_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "num_predict", "max_new_tokens")


def name_of(model: "str | BaseChatModel | None") -> str:
    if model is None or isinstance(model, str):
        return model or DEFAULT_MODEL
    if not hasattr(model, "bind_tools"):
        raise SetupError(f"model must be a name or a LangChain chat model, not {type(model).__name__}.")
    described = model._get_ls_params()
    return ":".join(filter(None, (described.get("ls_provider"), described.get("ls_model_name"))))


def provider_of(name: str) -> str:
    provider = name.partition(":")[0]
    return _SAME_PROVIDER.get(provider, provider)


def profile_of(name: str) -> Profile:
    """The profile that follows from the model's name alone, without loading the model."""
    if name == VERBATIM:
        return Profile(writes_prose=False, can_judge=False, concurrency=2)
    profile = _PROFILES.get(provider_of(name), _OTHER)
    if profile.is_small:
        # SmolLM2 tells success from failure no better than chance, and other files are unmeasured.
        return replace(profile, can_judge=not name.partition(":")[2] or "smollm3" in name.lower())
    return replace(profile, decodes_json_schema=True) if _is_gpt_oss_on_groq(name) else profile


def refined(profile: Profile, chat: "BaseChatModel") -> Profile:
    """Add what LangChain knows of the loaded model."""
    known = _langchain_profile(chat)
    has_schemas = provider_of(name_of(chat)) in _SDKS and bool(known.get("structured_output"))
    thinking = getattr(chat, "thinking", None)
    thinks = isinstance(thinking, dict) and thinking.get("type") in ("enabled", "adaptive")
    return replace(
        profile,
        decodes_json_schema=profile.decodes_json_schema or has_schemas,
        forces_tools=known.get("tool_choice") is not False and not thinks,
    )


def token_limits(chat: "BaseChatModel | None") -> tuple[int | None, int | None]:
    """The most that the model reads and the most that it writes, where LangChain knows."""
    known = _langchain_profile(chat)
    return getattr(chat, "num_ctx", None) or known.get("max_input_tokens"), known.get("max_output_tokens")


def check(name: str) -> None:
    """Raise for a missing key or extra, without loading the model."""
    if name.startswith("groq:") and not os.environ.get("GROQ_API_KEY"):
        raise SetupError(
            f"{name} needs a key. Set GROQ_API_KEY, or name a model that needs none: local is a small one "
            "on this machine, and verbatim keeps a conversation's own words. "
            'Write EpisodeManager("verbatim") in code, or --model verbatim on the command line.'
        )
    if provider_of(name) == LOCAL:
        from extractor.llm.local.chat import import_llama_cpp

        import_llama_cpp()


def load(name: str) -> "BaseChatModel":
    check(name)
    if provider_of(name) == LOCAL:
        from extractor.llm.local.chat import LocalChatModel
        from extractor.llm.local.weights import gguf_path

        return LocalChatModel(path=gguf_path(name.partition(":")[2]))
    from langchain.chat_models import init_chat_model

    try:
        chat: BaseChatModel = init_chat_model(name, **_client_options(name))
    except Exception as error:  # Each provider raises its own type for a missing key.
        raise SetupError(f"Cannot load the model {name}: {_load_failure(error, name)}") from error
    # Only a loaded model has the profile that says which settings it takes.
    for setting, value in _settings(chat).items():
        if setting in type(chat).model_fields:
            setattr(chat, setting, value)
    return chat


def invoke(
    chat: "BaseChatModel", messages: list["BaseMessage"], options: dict[str, Any], output_limit: int | None
) -> "AIMessage":
    """Make one call, and raise whatever the client raises. `options` are in the terms of OpenAI's API."""
    from langchain_core.messages import AIMessage

    options = dict(options)
    # An earlier Gemini client is closed for good when any copy of its chat model is collected.
    if not (hasattr(chat, "__del__") and hasattr(chat, "max_output_tokens")):
        chat = _for_one_call(chat, output_limit)
    elif output_limit:
        options["max_output_tokens"] = output_limit
    choice = options.pop("tool_choice", None)
    bound = _with_tools(chat, tools, choice) if (tools := options.pop("tools", None)) else chat
    try:
        return bound.invoke(messages, **options)
    except Exception as error:
        if type(error).__name__ != "LengthFinishReasonError":
            raise
        # OpenAI's client raises for JSON that was cut off, but that reply is billed like any other.
        used = vars(error)["completion"].usage
    counts = {"input_tokens": used.prompt_tokens, "output_tokens": used.completion_tokens}
    usage = counts | {"total_tokens": used.total_tokens}
    return AIMessage("", response_metadata={"finish_reason": "length"}, usage_metadata=usage)


def _with_tools(chat: "BaseChatModel", tools: list[Any], choice: str) -> "Runnable[Any, AIMessage]":
    """Bedrock's client refuses a choice that its model does not have, and some of its models have none."""
    for attempt in dict.fromkeys((choice, "auto", None)):
        with suppress(ValueError, NotImplementedError):
            return chat.bind_tools(tools, tool_choice=attempt)
    raise BadRequestError(f"{name_of(chat)} takes no tools.", names_the_form=True)


def _for_one_call(chat: "BaseChatModel", output_limit: int | None) -> "BaseChatModel":
    """The model itself, or a copy with the settings that this call needs. Copies share its client."""
    from langchain_core.globals import get_llm_cache

    fields = getattr(type(chat), "model_fields", {})
    changes: dict[str, Any] = {}
    if output_limit and (setting := next((name for name in _OUTPUT_LIMITS if name in fields), None)):
        changes[setting] = output_limit
    if "num_ctx" in fields and getattr(chat, "num_ctx", None) is None:
        changes["num_ctx"] = OLLAMA_CONTEXT
    if get_llm_cache() is not None and chat.cache is None:
        # Some clients leave the model's name out of the cache key, and `forget` cannot reach a cache.
        changes["cache"] = False
    return chat.model_copy(update=changes) if changes else chat


def _langchain_profile(chat: "BaseChatModel | None") -> dict[str, Any]:
    return dict(getattr(chat, "profile", None) or {})


def _is_gpt_oss_on_groq(name: str) -> bool:
    return name.startswith("groq:") and "gpt-oss" in name


def _client_options(name: str) -> dict[str, Any]:
    """We pass our own HTTP client: LangChain's hides the response headers, and is shared across a fork."""
    provider = provider_of(name)
    timeout = profile_of(name).deadline
    hooks = {"response": [note_response]}
    options: dict[str, Any] = {"timeout": timeout, "max_retries": 0}
    if provider == "ollama":
        return {"num_ctx": OLLAMA_CONTEXT, "sync_client_kwargs": {"timeout": timeout, "event_hooks": hooks}}
    if provider == "groq":
        import httpx

        limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
        options["http_client"] = httpx.Client(event_hooks=hooks, limits=limits)
    elif sdk := _SDKS.get(provider):
        package = import_module(f"langchain_{sdk}")
        # An earlier ChatAnthropic has no such field, and would send it along with every request.
        if sdk == "openai" or "http_client" in package.ChatAnthropic.model_fields:
            options["http_client"] = import_module(sdk).DefaultHttpxClient(event_hooks=hooks)
    elif provider == "bedrock":
        # Earlier clients refuse `timeout` and `max_retries`. Bedrock's older API has tools for few models.
        config = import_module("botocore.config").Config(read_timeout=timeout, retries={"max_attempts": 0})
        return {"config": config} | ({"beta_use_converse_api": True} if name.startswith("bedrock:") else {})
    return options


def _settings(chat: "BaseChatModel") -> dict[str, Any]:
    """Temperature 0, low reasoning effort and no stored copy at the provider, where the model takes them."""
    known = _langchain_profile(chat)
    name = name_of(chat)
    settings: dict[str, Any] = {"cache": False}
    # A model of OpenAI or Anthropic that LangChain does not know is new, and new ones refuse a temperature.
    takes_temperature = known.get("temperature", not re.match(r"(openai|azure):(gpt-|o)|anthropic:", name))
    reasons = provider_of(name) in ("openai", "azure") and known.get("reasoning_output")
    # Gemini's current models ignore it, and their client warns of that.
    if takes_temperature and not reasons and not name.startswith("google_"):
        settings["temperature"] = 0
    if _is_gpt_oss_on_groq(name) or (reasons and "low" in known.get("reasoning_effort_levels", ())):
        settings["reasoning_effort"] = "low"
    if name.startswith("openai:") and known:
        # Its Responses API keeps every request unless told not to, and `forget` could not reach that.
        settings["store"] = False
    return settings


def _load_failure(error: Exception, name: str) -> str:
    if isinstance(error, ImportError) and "socks" in str(error).lower():
        return "a SOCKS proxy is set, and that needs one more package. Run: pip install socksio"
    missing = str(error.name) if isinstance(error, ModuleNotFoundError) else ""
    if (package := missing.replace("botocore", "langchain_aws").replace("_", "-")).startswith("langchain-"):
        return f"its client is not installed. Run: pip install {package}"
    if ":" in name and not isinstance(error, ValueError):
        return first_line(error)
    return f"{first_line(error)} Names look like {DEFAULT_MODEL}, local or verbatim."
