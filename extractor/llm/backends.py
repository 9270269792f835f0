"""Load the chat model that a name stands for, and say what it can do. Every provider's quirk is here."""

import os
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from extractor.errors import SetupError
from extractor.llm.calls import note_response
from extractor.llm.local.library import import_llama_cpp
from extractor.llm.local.profile import local_profile
from extractor.llm.profile import DEFAULT_MODEL, LOCAL, VERBATIM, Profile
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, BaseMessage

OLLAMA_CONTEXT = 16_384

# These models think before they write, and that comes out of the output allowance.
_REASONING = Profile(output_room=4_000, deadline=180)
_PROFILES = {
    "groq": Profile(takes_output_limit=True, deadline=90),
    "openai": _REASONING,
    "anthropic": _REASONING,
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
# These models cannot be made to call a tool, though LangChain's profiles do not say so.
_UNFORCED = ("anthropic:claude-fable-5-1",)
_OUTPUT_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "num_predict", "max_new_tokens")


def name_of(model: "str | BaseChatModel | None") -> str:
    if model is None or isinstance(model, str):
        return model or DEFAULT_MODEL
    if not hasattr(model, "bind_tools"):
        raise SetupError(f"model must be a name or a LangChain chat model, not {type(model).__name__}.")
    described = model._get_ls_params()
    return ":".join(filter(None, (described.get("ls_provider"), described.get("ls_model_name"))))


def profile_of(name: str) -> Profile:
    """The profile that follows from the model's name alone, without loading the model."""
    provider, _, model = name.partition(":")
    if name == VERBATIM:
        return Profile(writes_prose=False, can_judge=False, concurrency=2)
    if provider == LOCAL:
        return local_profile(model)
    profile = _PROFILES.get(provider, _OTHER)
    return replace(profile, decodes_json_schema=True) if _is_gpt_oss_on_groq(name) else profile


def refined(profile: Profile, chat: "BaseChatModel") -> Profile:
    """Add what LangChain knows of the loaded model."""
    known = _langchain_profile(chat)
    name = name_of(chat)
    has_schemas = name.startswith(("openai:", "anthropic:")) and bool(known.get("structured_output"))
    thinking = getattr(chat, "thinking", None)
    thinks = isinstance(thinking, dict) and thinking.get("type") in ("enabled", "adaptive")
    return replace(
        profile,
        decodes_json_schema=profile.decodes_json_schema or has_schemas,
        forces_tools=known.get("tool_choice") is not False and not thinks and not name.startswith(_UNFORCED),
    )


def token_limits(chat: "BaseChatModel | None") -> tuple[int | None, int | None]:
    """The most that the model reads and the most that it writes, where LangChain knows."""
    known = _langchain_profile(chat)
    return getattr(chat, "num_ctx", None) or known.get("max_input_tokens"), known.get("max_output_tokens")


def check(name: str) -> None:
    """Raise for a missing key or extra, without loading the model."""
    if name.startswith("groq:") and not os.environ.get("GROQ_API_KEY"):
        raise SetupError(
            f"{name} needs a key. Set GROQ_API_KEY, or run without one: "
            'EpisodeManager("local") in code, --model local on the command line.'
        )
    if name.partition(":")[0] == LOCAL:
        import_llama_cpp()


def load(name: str, may_set_temperature: bool = True) -> "BaseChatModel":
    check(name)
    provider, _, rest = name.partition(":")
    if provider == LOCAL:
        from extractor.llm.local.chat import load_local

        return load_local(rest)
    from langchain.chat_models import init_chat_model

    try:
        chat: BaseChatModel = init_chat_model(name, **_client_options(name))
    except Exception as error:  # Each provider raises its own type for a missing key.
        raise SetupError(f"Cannot load the model {name}: {_load_failure(error, name)}") from error
    # Only a loaded model has the profile that says which settings it takes.
    settings = _settings(chat, may_set_temperature)
    return chat.model_copy(update={key: settings[key] for key in settings if key in type(chat).model_fields})


def for_one_call(chat: "BaseChatModel", output_limit: int | None) -> "BaseChatModel":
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


def invoke(chat: "BaseChatModel", messages: list["BaseMessage"], options: dict[str, Any]) -> "AIMessage":
    from langchain_core.messages import AIMessage

    try:
        return chat.invoke(messages, **options)
    except Exception as error:
        if type(error).__name__ != "LengthFinishReasonError":
            raise
        # OpenAI's client raises for JSON that was cut off, but that reply is billed like any other.
        used = vars(error)["completion"].usage
    counts = {"input_tokens": used.prompt_tokens, "output_tokens": used.completion_tokens}
    usage = counts | {"total_tokens": used.total_tokens}
    return AIMessage("", response_metadata={"finish_reason": "length"}, usage_metadata=usage)


def _langchain_profile(chat: "BaseChatModel | None") -> dict[str, Any]:
    return dict(getattr(chat, "profile", None) or {})


def _is_gpt_oss_on_groq(name: str) -> bool:
    return name.startswith("groq:") and "gpt-oss" in name


def _client_options(name: str) -> dict[str, Any]:
    """We pass our own HTTP client: LangChain's hides the response headers, and is shared across a fork."""
    provider = name.partition(":")[0]
    timeout = profile_of(name).deadline
    hooks = {"response": [note_response]}
    options: dict[str, Any] = {"timeout": timeout, "max_retries": 0}
    if provider == "ollama":
        return {"num_ctx": OLLAMA_CONTEXT, "sync_client_kwargs": {"timeout": timeout, "event_hooks": hooks}}
    if provider == "groq":
        import httpx

        limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
        options["http_client"] = httpx.Client(event_hooks=hooks, limits=limits)
    elif provider in ("openai", "anthropic"):
        import_module(f"langchain_{provider}")
        options["http_client"] = import_module(provider).DefaultHttpxClient(event_hooks=hooks)
    return options


def _settings(chat: "BaseChatModel", may_set_temperature: bool) -> dict[str, Any]:
    """Temperature 0, low reasoning effort and no stored copy at the provider, where the model takes them."""
    known = _langchain_profile(chat)
    name = name_of(chat)
    settings: dict[str, Any] = {}
    takes_temperature = known.get("temperature") is not False
    if name.startswith(("openai:gpt-", "openai:o", "anthropic:")):
        # A model that LangChain does not know is a new one, and new ones refuse a temperature.
        takes_temperature = known.get("temperature") is True
    if name.startswith("openai:") and known.get("reasoning_output"):
        takes_temperature = False
        if "low" in known.get("reasoning_effort_levels", ()):
            settings["reasoning_effort"] = "low"
    if name.startswith("openai:") and known:
        # Its Responses API keeps every request unless told not to, and `forget` could not reach that.
        settings["store"] = False
    if _is_gpt_oss_on_groq(name):
        settings["reasoning_effort"] = "low"
    if takes_temperature and may_set_temperature:
        settings["temperature"] = 0
    return settings


def _load_failure(error: Exception, name: str) -> str:
    if isinstance(error, ImportError) and "socks" in str(error).lower():
        return "a SOCKS proxy is set, and that needs one more package. Run: pip install socksio"
    if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("langchain_"):
        return f"its client is not installed. Run: pip install {str(error.name).replace('_', '-')}"
    if ":" in name and not isinstance(error, ValueError):
        return first_line(error)
    return f"{first_line(error)} Names look like {DEFAULT_MODEL}, local or verbatim."
