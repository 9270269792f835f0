"""Memory for LangChain's few-shot templates, and as a tool for agents that prefer to ask."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.example_selectors import BaseExampleSelector
from langchain_core.tools import BaseTool, StructuredTool

from extractor.errors import ExtractorError, InputError, ModelError
from extractor.manager import EpisodeManager
from extractor.prompt_files import prompt
from extractor.recall.blocks import FULL_LENGTH, episode_attributes, standing_steps
from extractor.recall.render import plain_text
from extractor.recall.result import MAX_STEPS, MAX_TOKENS
from extractor.recall.steps import Line, step_lines
from extractor.records import DEFAULT_SCOPE
from extractor.records.episode import Hit
from extractor.text.strings import shorten, unquoted

log = logging.getLogger(__name__)


class EpisodeExampleSelector(BaseExampleSelector):
    """Selects episodes to follow, never failures.

    Each example has the schema's fields, and `input` (the situation), `output` (the steps),
    `takeaway`, `outcome` and `date`. The query is the variable `input_key`, else all the variables.
    """

    def __init__(
        self,
        memory: EpisodeManager,
        *,
        scope: str = DEFAULT_SCOPE,
        user: str | None = None,
        k: int = 2,
        input_key: str | None = None,
    ) -> None:
        self._memory = memory
        self._scope = scope
        self._user = user
        self._k = k
        self._input_key = input_key

    def add_example(self, example: dict[str, str]) -> None:
        """Remember an `input` and its `output` as a successful conversation."""
        if not {"input", "output"} <= example.keys():
            raise InputError("An example needs `input` and `output`.")
        turns = [("user", example["input"]), ("assistant", example["output"])]
        report = self._memory.extract(turns, scope=self._scope, user=self._user, outcome="success")
        if report.status in ("failed", "pending"):
            raise ModelError(f"The example is {report.status}: {report.reason}")

    def select_examples(self, input_variables: dict[str, Any]) -> list[dict[str, str]]:
        if self._input_key and self._input_key not in input_variables:
            raise InputError(f"The template has no variable {self._input_key!r}.")
        query = (
            input_variables[self._input_key]
            if self._input_key
            else " ".join(map(str, input_variables.values()))
        )
        found = self._memory.recall(query, scope=self._scope, user=self._user, k=self._k)
        return [_as_example(shown, hit.content) for hit in found.episodes if (shown := found.as_seen(hit))]


def _as_example(episode: Hit, field_names: Iterable[str]) -> dict[str, str]:
    """A template needs every field by its name, even one that is empty or withheld."""
    texts = dict.fromkeys(["thoughts", *field_names], "")
    texts |= {name: unquoted(value) for name, value in episode.content.items() if value}
    texts |= {"input": episode.situation, "takeaway": episode.takeaway or ""}
    example = {name: plain_text(Line(name, shorten(text, FULL_LENGTH))) for name, text in texts.items()}
    steps = step_lines(standing_steps(episode), 0, MAX_STEPS, FULL_LENGTH)
    output = "\n".join(plain_text(line) for line in steps if line.name != "omitted")
    example |= {"output": output or example.get("action", "")} | episode_attributes(episode)
    # FewShotPromptTemplate formats twice, so a brace would become a variable.
    return {name: text.replace("{", "(").replace("}", ")") for name, text in example.items()}


def create_search_tool(
    memory: EpisodeManager,
    *,
    scope: str | Callable[[Any], str] = DEFAULT_SCOPE,
    user: str | Callable[[Any], str | None] | None = None,
    k: int = 2,
    max_tokens: int = MAX_TOKENS,
) -> BaseTool:
    """A tool with which an agent searches the memory itself.

    `scope` and `user` take a value or a function of the tool's runtime; the model cannot choose them.
    """

    def search_episodes(situation: str, runtime: ToolRuntime[Any, Any] = None) -> str:  # type: ignore[assignment]
        in_scope = scope(runtime) if callable(scope) else scope
        for_user = user(runtime) if callable(user) else user
        thread = runtime.config.get("configurable", {}).get("thread_id") if runtime else None
        try:
            found = memory.recall(situation, scope=in_scope or "", user=for_user, k=k, conversation_id=thread)
        except ExtractorError as error:
            log.error("Recall failed, and the agent goes on: %s", error)
            return prompt("search_failed")
        return found.as_prompt(max_tokens=max_tokens) or prompt("search_empty")

    return StructuredTool.from_function(search_episodes, description=prompt("search_tool"))
