"""Memory for LangChain's few-shot templates, and as a tool for agents that prefer to ask."""

import logging
from collections.abc import Callable
from typing import Any

from langchain.tools import ToolRuntime
from langchain_core.example_selectors import BaseExampleSelector
from langchain_core.tools import BaseTool, StructuredTool

from extractor.errors import ExtractorError, InputError, ModelError
from extractor.manager import EpisodeManager
from extractor.prompt_files import prompt
from extractor.recall.blocks import episode_block
from extractor.recall.render import plain_text
from extractor.recall.result import MAX_STEPS, MAX_TOKENS
from extractor.records import DEFAULT_SCOPE

log = logging.getLogger(__name__)


class EpisodeExampleSelector(BaseExampleSelector):
    """Selects episodes to follow, never failures.

    Each example has the schema's fields, and `input` (the situation), `output` (the steps),
    `outcome` and `date`. The query is the variable `input_key`, else all the variables.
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
        self._memory, self._scope, self._user, self._k = memory, scope, user, k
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
        examples = []
        for hit in self._memory.recall(query, scope=self._scope, user=self._user, k=self._k).episodes:
            if block := episode_block(hit, self._user, MAX_STEPS, 500, for_template=True):
                shown = block.situation + block.response
                fields = dict.fromkeys(["thoughts", *hit.content], "") | {
                    n: t for n, t in shown if n in hit.content
                }
                steps = [plain_text(text) for name, text in shown if name in ("call", "reply", "step")]
                example = {name: plain_text(text) for name, text in fields.items()} | block.attributes
                example |= {
                    "input": plain_text(shown[0][1]),
                    "output": "\n".join(steps) or example.get("action", ""),
                }
                # FewShotPromptTemplate formats twice, so a brace would become a variable.
                examples.append(
                    {name: text.replace("{", "(").replace("}", ")") for name, text in example.items()}
                )
        return examples


def create_search_tool(
    memory: EpisodeManager,
    *,
    scope: str | Callable[[Any], str] = DEFAULT_SCOPE,
    user: str | Callable[[Any], str | None] | None = None,
    k: int = 2,
    max_tokens: int = MAX_TOKENS,
) -> BaseTool:
    """`scope` and `user` take a value or a function of the tool's runtime; the model cannot choose them."""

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
