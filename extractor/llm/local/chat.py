"""llama.cpp in this process, as a LangChain chat model."""

import functools
import os
import secrets
import threading
from pathlib import Path
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult

from extractor.errors import ModelError, SetupError
from extractor.llm.failures import RequestTooLargeError
from extractor.llm.local.library import import_llama_cpp
from extractor.llm.local.template import template_for
from extractor.llm.local.weights import gguf_path

CONTEXT_TOKENS = 4096

_one_call_at_a_time = threading.Lock()


class LocalChatModel(BaseChatModel):
    """Answers one request at a time from a GGUF file, which stays loaded."""

    path: Path

    @property
    def _llm_type(self) -> str:
        return "llama.cpp"

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **options: Any,
    ) -> ChatResult:
        # Split "<|", or a transcript could spell the chat template's control tokens.
        turns = [
            {"role": turn["role"], "content": str(turn["content"]).replace("<|", "< |")}
            for turn in convert_to_openai_messages(messages)
        ]
        request = {"messages": turns, "temperature": 0, "max_tokens": 512, "stop": stop or [], **options}
        if "json_schema" in options.get("response_format", {}):
            request["grammar"] = _grammar(request.pop("response_format")["json_schema"]["schema"])
        with _one_call_at_a_time:
            reply = _server(self.path).handle_chat_completions(request)
        if error := reply.get("error"):
            if error.get("type") == "exceed_context_size_error":
                raise RequestTooLargeError("The request is longer than the local model's context.")
            raise ModelError(f"llama.cpp refused the request ({error.get('type')}).")
        choice = reply["choices"][0]
        used = reply["usage"]
        message = AIMessage(
            choice["message"]["content"] or "",
            response_metadata={"finish_reason": choice["finish_reason"]},
            usage_metadata={
                "input_tokens": used["prompt_tokens"],
                "output_tokens": used["completion_tokens"],
                "total_tokens": used["total_tokens"],
            },
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


def load_local(source: str) -> LocalChatModel:
    """`source` is what follows `local:` in the model's name."""
    return LocalChatModel(path=gguf_path(source))


def _grammar(schema: dict[str, Any]) -> str:
    """JSON on one line. Indentation would take a fifth of the time spent writing."""
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar: str = import_llama_cpp().json_schema_to_grammar(schema | {"x-guidance": layout})
    return grammar


@functools.cache
def _server(path: Path) -> Any:
    xllamacpp = import_llama_cpp()
    settings = xllamacpp.CommonParams()
    settings.model.path = str(path)
    settings.n_ctx = CONTEXT_TOKENS
    # With one slot, a request continues from the prefix that it shares with the one before.
    settings.n_parallel = 1
    if template := template_for(path):
        settings.chat_template = template
    settings.cache_ram_mib = 1024
    settings.verbosity = 0
    settings.warmup = False
    if hasattr(os, "sched_getaffinity") and (usable := len(os.sched_getaffinity(0))) < (os.cpu_count() or 0):
        # llama.cpp counts all the machine's cores, and its threads spin when they must share one.
        settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = usable
    # The library always opens an HTTP port. We never use it, so nobody else may either.
    settings.hostnames = ["127.0.0.1"]
    settings.api_keys = [secrets.token_urlsafe()]
    settings.ui = False
    try:
        return xllamacpp.Server(settings)
    except RuntimeError as error:
        raise SetupError(f"llama.cpp cannot load {path}: {error}") from error
