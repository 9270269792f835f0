"""llama.cpp in this process, as a LangChain chat model."""

import functools
import importlib
import os
import secrets
import threading
from pathlib import Path
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.outputs import ChatGeneration, ChatResult

from extractor.errors import ModelError, SetupError, needs_extra
from extractor.llm.failures import RequestTooLargeError

CONTEXT_TOKENS = 4096
# SmolLM3's own template lets it think aloud, which takes minutes on a CPU. It also puts today's date in
# front of every prompt, and obeys `/think` in the instructions.
CHAT_WITHOUT_THINKING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'system' %}Reasoning Mode: /no_think\n\n{% endif %}"
    "{% if message.role == 'assistant' %}<think>\n\n</think>\n{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n{% endif %}"
)

_one_call_at_a_time = threading.Lock()


class LocalChatModel(BaseChatModel):
    """Answers one request at a time from a GGUF file, which stays loaded."""

    path: Path
    max_tokens: int = 512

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
        request: dict[str, Any] = {"messages": turns, "temperature": 0, "max_tokens": self.max_tokens}
        request |= {"stop": stop or [], **options}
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


def template_for(path: Path) -> str | None:
    """None keeps the file's own template."""
    with path.open("rb") as file:
        # A GGUF file names its architecture first.
        return CHAT_WITHOUT_THINKING if b"smollm3" in file.read(128) else None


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
