"""Load the chat model that a name stands for."""

import importlib
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from extractor.errors import SetupError, needs_extra
from extractor.text import first_line

if TYPE_CHECKING:
    import httpx
    from langchain_core.language_models import BaseChatModel

DEFAULT_MODEL = "groq:openai/gpt-oss-120b"
VERBATIM = "verbatim"
LOCAL = "local"
TIMEOUT_SECONDS = 90

_seen = threading.local()


def name_of(model: "str | BaseChatModel | None") -> str:
    if model is None or isinstance(model, str):
        return model or DEFAULT_MODEL
    if not hasattr(model, "bind_tools"):
        raise SetupError(f"model must be a name or a LangChain chat model, not {type(model).__name__}.")
    described = model._get_ls_params()
    return ":".join(filter(None, (described.get("ls_provider"), described.get("ls_model_name"))))


def is_local(name: str) -> bool:
    return name.partition(":")[0] == LOCAL


def check(name: str) -> None:
    """Raise for a missing key or extra, without loading the model."""
    if name.startswith("groq:") and not os.environ.get("GROQ_API_KEY"):
        raise SetupError(
            f"{name} needs a key. Set GROQ_API_KEY, or run without one: "
            'EpisodeManager("local") in code, --model local on the command line.'
        )
    if is_local(name):
        import_llama_cpp()


def import_llama_cpp() -> Any:
    # OpenMP reads this as it loads. Its default wait spins so long that one busy core stalls all threads.
    is_ours = "GOMP_SPINCOUNT" not in os.environ
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        with needs_extra("local", "The local model"):
            return importlib.import_module("xllamacpp")
    except ImportError as error:
        raise SetupError(f"llama.cpp cannot be loaded: {error}. On Debian, install libgomp1.") from error
    finally:
        if is_ours:
            os.environ.pop("GOMP_SPINCOUNT", None)


def load(name: str) -> "BaseChatModel":
    check(name)
    provider, _, rest = name.partition(":")
    if provider == LOCAL:
        from extractor.llm.local import LocalChatModel
        from extractor.llm.weights import DEFAULT_REPO, gguf_path

        return LocalChatModel(path=gguf_path(rest or DEFAULT_REPO))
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
