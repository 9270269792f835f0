"""Load the chat model that a name stands for."""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from extractor.errors import SetupError
from extractor.llm.local.library import import_llama_cpp
from extractor.llm.local.profile import local_profile
from extractor.llm.profile import DEFAULT_MODEL, LOCAL, VERBATIM, Profile
from extractor.text import first_line

if TYPE_CHECKING:
    import httpx
    from langchain_core.language_models import BaseChatModel

TIMEOUT_SECONDS = 90

_seen = threading.local()


def name_of(model: "str | BaseChatModel | None") -> str:
    if model is None or isinstance(model, str):
        return model or DEFAULT_MODEL
    if not hasattr(model, "bind_tools"):
        raise SetupError(f"model must be a name or a LangChain chat model, not {type(model).__name__}.")
    described = model._get_ls_params()
    return ":".join(filter(None, (described.get("ls_provider"), described.get("ls_model_name"))))


def profile_of(name: str) -> Profile:
    provider, _, model = name.partition(":")
    if name == VERBATIM:
        return Profile(writes_prose=False, is_trusted=False, concurrency=2)
    if provider == LOCAL:
        return local_profile(model)
    if provider == "groq":
        return Profile(decodes_json_schema="gpt-oss" in model, takes_output_limit=True)
    return Profile()


def check(name: str) -> None:
    """Raise for a missing key or extra, without loading the model."""
    if name.startswith("groq:") and not os.environ.get("GROQ_API_KEY"):
        raise SetupError(
            f"{name} needs a key. Set GROQ_API_KEY, or run without one: "
            'EpisodeManager("local") in code, --model local on the command line.'
        )
    if name.partition(":")[0] == LOCAL:
        import_llama_cpp()


def load(name: str) -> "BaseChatModel":
    check(name)
    provider, _, rest = name.partition(":")
    if provider == LOCAL:
        from extractor.llm.local.chat import load_local

        return load_local(rest)
    if provider == "groq":
        return _groq(rest)
    from langchain.chat_models import init_chat_model

    try:
        return init_chat_model(name, temperature=0, timeout=TIMEOUT_SECONDS, max_retries=0)
    except Exception as error:  # Each provider raises its own type for a missing key.
        cause = first_line(error)
        raise SetupError(
            f"Cannot load the model {name}: {cause} Names look like {DEFAULT_MODEL}, local or verbatim."
        ) from error


def take_headers() -> Mapping[str, str]:
    """The headers of the reply that this thread just had from Groq; LangChain drops them."""
    headers: Mapping[str, str] = vars(_seen).pop("headers", {})
    return headers


def _groq(model: str) -> "BaseChatModel":
    import httpx
    from langchain_groq import ChatGroq

    def remember(response: "httpx.Response") -> None:
        _seen.headers = response.headers

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
    return ChatGroq(
        model=model,
        temperature=0,
        timeout=TIMEOUT_SECONDS,
        max_retries=0,
        reasoning_effort="low" if "gpt-oss" in model else None,
        http_client=httpx.Client(event_hooks={"response": [remember]}, limits=limits),
    )
