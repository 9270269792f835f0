"""Memory for LangChain's few-shot templates, and as a tool for agents that prefer to ask."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.example_selectors import BaseExampleSelector
from langchain_core.tools import BaseTool, StructuredTool

from extractor.agents.guidance import shown_ids, sources_of
from extractor.agents.recording import Participant, Recorder
from extractor.errors import ExtractorError, InputError, ModelError
from extractor.manager import EpisodeManager
from extractor.prompt_files import prompt
from extractor.recall.render import example_texts
from extractor.recall.result import MAX_TOKENS
from extractor.records import DEFAULT_SCOPE

log = logging.getLogger(__name__)


@dataclass(eq=False)
class EpisodeExampleSelector(BaseExampleSelector):
    """Selects episodes to follow, never failures.

    Each example has the schema's fields, and `input` (the situation), `output` (the steps),
    `takeaway`, `outcome` and `date`. The query is the variable `input_key`, else all the variables.
    """

    memory: EpisodeManager
    _: KW_ONLY
    scope: str = DEFAULT_SCOPE
    user: str | None = None
    k: int = 2
    input_key: str | None = None

    def add_example(self, example: dict[str, str]) -> None:
        """Remember an `input` and its `output` as a successful conversation.

        Raises:
            InputError: One of the two is missing.
            ModelError: No episode could be extracted now.
        """
        if not {"input", "output"} <= example.keys():
            raise InputError("An example needs `input` and `output`.")
        turns = [("user", example["input"]), ("assistant", example["output"])]
        report = self.memory.extract(turns, scope=self.scope, user=self.user, outcome="success")
        if report.status in ("failed", "pending"):
            raise ModelError(f"The example is {report.status}: {report.reason}")

    def select_examples(self, input_variables: dict[str, Any]) -> list[dict[str, str]]:
        """Return up to `k` examples for the template's variables, best first.

        Raises:
            InputError: There is no variable named `input_key`.
        """
        if self.input_key and self.input_key not in input_variables:
            raise InputError(f"The template has no variable {self.input_key!r}.")
        query = input_variables.get(self.input_key or "", " ".join(map(str, input_variables.values())))
        found = self.memory.recall(query, scope=self.scope, user=self.user, k=self.k)
        # FewShotPromptTemplate formats twice, so a brace would become a variable.
        brackets = str.maketrans("{}", "()")
        examples = map(example_texts, found.episodes)
        return [{name: text.translate(brackets) for name, text in example.items()} for example in examples]


def create_search_tool(
    memory: EpisodeManager,
    *,
    scope: str | Callable[[Any], str] = DEFAULT_SCOPE,
    user: str | Callable[[Any], str | None] | None = None,
    k: int = 2,
    max_tokens: int = MAX_TOKENS,
) -> BaseTool:
    """Return a tool with which an agent searches the memory itself.

    `scope` and `user` take a value or a function of the tool's runtime; the model cannot choose them.
    If memory fails, the tool says so and the agent goes on. A conversation that is held out finds nothing.
    """

    def search_episodes(situation: str, runtime: ToolRuntime[Any, Any] = None) -> str:  # type: ignore[assignment]
        in_scope = scope(runtime) if callable(scope) else scope
        for_user = user(runtime) if callable(user) else user
        thread = runtime.config.get("configurable", {}).get("thread_id") if runtime else None
        try:
            if runtime and _is_held_out(memory, runtime.state, thread, in_scope or "", for_user):
                return prompt("search_empty")
            found = memory.recall(
                situation, scope=in_scope or "", user=for_user, k=k, conversation_id=thread, record=False
            )
            if thread:
                shown = shown_ids(sources_of(found.shown(max_tokens=max_tokens)))
                memory.components.corrections.record_shown(
                    shown, in_scope, str(thread), for_user and str(for_user)
                )
        except ExtractorError as error:
            log.error("Recall failed, and the agent goes on: %s", error)
            return prompt("search_failed")
        return found.as_prompt(max_tokens=max_tokens) or prompt("search_empty")

    return StructuredTool.from_function(search_episodes, description=prompt("search_tool"))


def _is_held_out(memory: EpisodeManager, state: Any, thread: object, scope: str, user: str | None) -> bool:
    """By the stored arm, or by the middleware's share while the conversation is still being recorded."""
    run = state if isinstance(state, Mapping) else {}
    who = Participant(str(thread or run.get("episode_run")), scope, user and str(user), None)
    return Recorder(memory, who, {}, run.get("episode_holdout", 0.0)).arm().held_out
