"""The one public entrance. It hands each call to the part that does the work."""

import builtins
import itertools
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, Unpack

from extractor import arguments
from extractor.arguments import NOT_GIVEN, About, Conversations, Listing, Messages, Where, async_twin
from extractor.components import Components
from extractor.errors import InputError, SetupError
from extractor.jobs.check import check_setup
from extractor.jobs.run import OnReport
from extractor.jobs.service import RunOptions
from extractor.jobs.worker import Worker
from extractor.learning.edits import Correction
from extractor.learning.playbook import MAX_TOKENS, playbook_of
from extractor.learning.tasks import Task
from extractor.llm.model import Model
from extractor.pipeline.commit.eraser import selection
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.extract.recipe import MetadataFns
from extractor.pipeline.extract.schema import SchemaSource, load_schema
from extractor.privacy.redact import Redaction
from extractor.recall.recaller import Question, check_k
from extractor.recall.result import Recall
from extractor.records import (
    DEFAULT_SCOPE,
    Episode,
    EpisodeState,
    Outcome,
    Report,
    Step,
    StoredEpisode,
    Transcript,
)
from extractor.records.base import validated
from extractor.records.conversation import Conversation, SameId
from extractor.records.knowledge import Contradiction, Lesson, Retired, TaskLog
from extractor.records.report import Checkup, Imported, MemoryStatus, Preview, Removed, Summary
from extractor.sharing import Sharing
from extractor.storage.catalog import Catalog, database_at
from extractor.transfer.exports import export_file
from extractor.validation import checked

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings
    from langchain_core.language_models import BaseChatModel
    from langgraph.store.base import BaseStore

log = logging.getLogger(__name__)


@checked
class EpisodeManager:
    """An episodic memory. It is thread-safe, and opens its db and loads its models on first use.

    Args:
        model: A name such as `groq:openai/gpt-oss-120b` (the default), `local` or `verbatim`,
            or a LangChain chat model.
        schema: A Pydantic model, a preset (`support`, `tutoring`, `coding`) or a JSON Schema
            file. None takes what the db was last used with.
        instructions: Added to the extraction prompt.
        db: A folder, or a `postgresql://` URL.
        store: A LangGraph store to publish to, in place of the db's own.
        embeddings: An ONNX model's name or LangChain `Embeddings`. None takes the db's.
        redact: False turns redaction off; a function from text to text runs after the built-in rules.
        keep_system: Send system messages to the model too.
        metadata_fns: Each is called with an episode and its transcript, and fills that metadata key.
        preferences: Also find users' preferences, with a second call for each conversation.
        concurrency: Calls at once in batches and workers: 16, or fewer for a model on this machine.
        rpm: Requests a minute, for a provider that does not report its limits.
        tpm: Tokens a minute, likewise.
    """

    def __init__(
        self,
        model: "str | BaseChatModel | None" = None,
        *,
        schema: SchemaSource | None = Episode,
        instructions: str | None = None,
        db: str | os.PathLike[str] = ".episodes",
        store: "BaseStore | None" = None,
        embeddings: "Embeddings | str | None" = None,
        redact: Redaction = True,
        keep_system: bool = False,
        metadata_fns: MetadataFns | None = None,
        preferences: bool = False,
        concurrency: int | None = None,
        rpm: int | None = None,
        tpm: int | None = None,
    ) -> None:
        for name, limit in {"concurrency": concurrency, "rpm": rpm, "tpm": tpm}.items():
            if limit is not None and not (isinstance(limit, int) and limit >= 1):
                raise SetupError(f"{name} must be a whole number, at least 1.")
        language_model = Model(model, rpm, tpm)
        configuration = Configuration(
            Catalog(database_at(db), store),
            language_model,
            None if schema is None else load_schema(schema),
            instructions,
            keep_system,
            metadata_fns or {},
            preferences,
        )
        self.components = Components(
            configuration, embeddings, redact, concurrency or language_model.profile.concurrency
        )
        self.lessons = self.components.lessons
        self.preferences = self.components.preferences

    # Remembering

    def extract(
        self,
        messages: Messages | Transcript,
        *,
        restore_forgotten: bool = False,
        same_id: SameId | None = None,
        **about: Unpack[About],
    ) -> Report:
        """Extract one conversation now, and return what became of it.

        `messages` are LangChain messages, OpenAI-style dicts or (role, text) pairs. `restore_forgotten`
        takes back a conversation that was forgotten. A model's failure is a `failed` report, not an error.
        It replaces whatever has its id, with a warning if that is unrelated; see `same_id` of `extract_many`.

        Raises:
            InputError: The messages cannot be read, or the id belongs to another user.
            SetupError: The key is missing or refused, or the db was set up another way.
        """
        return self.components.jobs.extract(
            arguments.to_transcript(messages, about), restore_forgotten, same_id
        )

    def extract_many(
        self,
        conversations: Conversations,
        *,
        scope: str = DEFAULT_SCOPE,
        restore_forgotten: bool = False,
        same_id: SameId = "refuse",
        max_cost: float | None = None,
        dry_run: bool = False,
        batch: bool = False,
        wait: bool = True,
        on_report: OnReport | None = None,
    ) -> Summary:
        """Extract native records, or what `read` yields, as a stream. Returns the counts and the cost.

        Args:
            scope: For the records that name none.
            same_id: What to do when an unrelated conversation has a record's id: `refuse` it, `replace` the
                stored one, or `keep_both`. A version that was edited or has grown always replaces.
            max_cost: Dollars, at which the run stops and leaves the rest pending.
            dry_run: Only estimate the cost.
            batch: Use the provider's Batch API, at half price.
            wait: With False, leave the batch running for `collect` or a worker.
            on_report: Called with each conversation's report and the summary so far.

        Raises:
            SetupError: As for `extract`. A record that cannot be read only counts as failed.
        """
        items = arguments.to_transcripts(conversations, scope)
        if dry_run:
            return self.components.jobs.estimate(items, same_id=same_id, batch=batch, on_report=on_report)
        options = RunOptions(max_cost=max_cost, batch=batch, wait=wait, on_report=on_report)
        return self.components.jobs.extract_many(items, restore_forgotten, same_id, options)

    def collect(
        self, *, wait: bool = True, cancel: bool = False, on_report: OnReport | None = None
    ) -> Summary:
        """Finish what is with the provider in batches, and return the counts and the cost.

        Without `wait`, it takes only what has ended. `cancel` keeps what is answered and frees the rest.
        """
        return self.components.jobs.collect(wait=wait, cancel=cancel, on_report=on_report)

    def check(self) -> Checkup:
        """Try the db, store, embedder, schema and model on one built-in conversation.

        Returns each part's result, failures included. It stores no episode.
        """
        return check_setup(self.components.pipeline, self.components.index)

    def submit(
        self,
        messages: Messages | Transcript,
        *,
        after: timedelta | float | None = None,
        append: bool = False,
        restore_forgotten: bool = False,
        same_id: SameId | None = None,
        **about: Unpack[About],
    ) -> Report:
        """Store a conversation durably for a worker, with no model call, and return its report.

        Args:
            after: How long it must be quiet before it is extracted; a number counts seconds.
            append: Add the messages that are new to the stored transcript, instead of replacing it.
            restore_forgotten: Take back a conversation that was forgotten.
            same_id: As for `extract`.

        Raises:
            InputError: The messages cannot be read, or the id belongs to another user.
        """
        wait = arguments.to_period(after, "after") or timedelta()
        return self.components.jobs.submit(
            arguments.to_transcript(messages, about), wait, append, restore_forgotten, same_id=same_id
        )

    def worker(
        self,
        *,
        consolidate: bool = False,
        keep_transcripts: timedelta | None = None,
        keep_episodes: timedelta | None = None,
    ) -> Worker:
        """Return a background worker, which runs inside a `with` block.

        Every ten minutes it also writes lessons if `consolidate` is set, and prunes as `prune` does.
        """
        return self.components.jobs.worker(
            consolidate=consolidate,
            keep_transcripts=arguments.to_period(keep_transcripts, "keep_transcripts"),
            keep_episodes=arguments.to_period(keep_episodes, "keep_episodes"),
        )

    def drain(self, *, due_only: bool = False) -> Summary:
        """Extract everything that is pending, now, and return the counts and the cost.

        It leaves what a cost cap or a batch holds, and with `due_only` what is still waiting out `after`.

        Raises:
            PausedError: A daily limit or the budget is reached.
            SetupError: As for `extract`.
        """
        return self.components.jobs.drain(due_only=due_only)

    def retry(
        self, *, scope: str | None = None, conversation_id: str | None = None, capped: bool = False
    ) -> int:
        """Try failed and delayed conversations now, in every scope unless one is given. Returns how many.

        A worker that waits out a refused key or a limit, in any process, tries again at once.
        `capped` also hands to the workers what a run with `max_cost` left pending.
        """
        named = arguments.to_ids(conversation_id=conversation_id)
        return self.components.jobs.retry(scope, named["conversation_id"], capped)

    def reprocess(
        self,
        *,
        force: bool = False,
        max_cost: float | None = None,
        batch: bool = False,
        wait: bool = True,
        on_report: OnReport | None = None,
        **where: Unpack[Listing],
    ) -> Summary:
        """Extract stored transcripts again with this manager's model, schema and instructions.

        It takes those written another way, or all with `force`, and keeps what people decided. The other
        arguments and the result are as for `extract_many`.
        """
        options = RunOptions(max_cost=max_cost, batch=batch, wait=wait, on_report=on_report)
        return self.components.jobs.reprocess(arguments.to_filters(where, Listing), force, options)

    def preview(self, limit: int = 3, *, force: bool = False, **where: Unpack[Listing]) -> Iterator[Preview]:
        """Yield what `reprocess` would write for the first `limit` conversations. No episode is changed."""
        return self.components.jobs.preview(arguments.to_filters(where, Listing), force, limit)

    def add_episode(
        self,
        content: Mapping[str, Any],
        *,
        outcome: Outcome = "success",
        takeaway: str | None = None,
        avoid: str | None = None,
        tags: Sequence[str] = (),
        scope: str = DEFAULT_SCOPE,
        user: str | None = None,
    ) -> StoredEpisode:
        """Add an episode that a person wrote, and return it. It is approved; adding it twice changes nothing.

        Raises:
            InputError: `content` does not fit the schema.
        """
        about = {"outcome": outcome, "takeaway": takeaway, "avoid": avoid, "tags": tags, "scope": scope}
        return self.components.adopter.add(content, about | arguments.to_ids(user=user))

    def task(
        self,
        goal: str,
        *,
        task_id: str | None = None,
        scope: str = DEFAULT_SCOPE,
        user: str | None = None,
        plan: str | None = None,
        derived_from: Sequence[Lesson | str] | Lesson | str = (),
    ) -> Task:
        """Start recording work that is not a chat, and return the `Task` that takes its steps.

        `derived_from` names the lessons that led to it.
        """
        named = arguments.to_ids(task_id=task_id, user=user)
        sources = arguments.to_lesson_ids(derived_from)
        return self.components.tasks.begin(goal, named["task_id"], scope, named["user"], plan, sources)

    # Recalling

    def recall(
        self,
        query: str | Messages | None = None,
        *,
        scope: str = DEFAULT_SCOPE,
        user: str | None = None,
        k: int = 2,
        conversation_id: str | None = None,
        proven_only: bool = False,
        any_outcome: bool = False,
        from_user: str | None = None,
        record: bool = True,
        tools: Collection[str] | None = None,
        explain: bool = False,
        **where: Unpack[Where],
    ) -> Recall:
        """Return what memory knows for a text or the messages so far; without a query, the most recent.

        Args:
            user: Who the prompt is for. Other users' episodes come as their shared copies.
            k: How many worked examples.
            conversation_id: Leaves out its own episodes, and notes what was shown in it unless `record` is
                False.
            proven_only: Only successes are examples.
            any_outcome: One ranking of every episode, in `episodes`, as for a search.
            from_user: Only that user's episodes.
            tools: The names of the tools that the agent is offered. No step that needs another is suggested.
            explain: Fill `misses` with why the nearest other episodes were left out.

        Raises:
            InputError: The query or a filter cannot be used.
        """
        check_k(k)
        if isinstance(tools, str):
            raise InputError("tools must be a list of names, not one text.")
        named = arguments.to_ids(user=from_user, exclude_conversation=conversation_id)
        filters = arguments.to_filters(where, Where, scope=DEFAULT_SCOPE if scope is None else scope, **named)
        viewer = arguments.to_ids(user=user)["user"]
        return self.components.recaller.recall(
            Question(query, filters, k, viewer, proven_only, any_outcome, record, tools, explain)
        )

    def playbook(self, *, scope: str = DEFAULT_SCOPE, max_tokens: int = MAX_TOKENS) -> str:
        """Return a scope's know-how as Markdown, by topic, in the form that any user may see.

        The same memory gives the same text, with no model call.

        Raises:
            InputError: `max_tokens` leaves no room even for the heading.
        """
        within = arguments.to_filters({}, Where, scope=scope).scope or DEFAULT_SCOPE
        parts = self.components
        return playbook_of(parts.catalog, parts.index, parts.sharer, within, max_tokens)

    def feedback(
        self, episode_id: str, helpful: bool, *, conversation_id: str | None = None
    ) -> StoredEpisode:
        """Say whether a recalled episode helped, and return it with its new `rating`, by which recall goes.

        Raises:
            NotFoundError: There is no such episode.
        """
        named = arguments.to_ids(conversation_id=conversation_id)
        return self.components.corrections.rate(episode_id, helpful, **named)

    @property
    def approved_only(self) -> bool:
        """Whether recall is limited to approved episodes and verified lessons. Kept in the db."""
        return self.components.recaller.approved_only

    @approved_only.setter
    def approved_only(self, is_on: bool) -> None:
        self.components.recaller.set_approved_only(is_on)

    @property
    def sharing(self) -> Sharing:
        """What one user's episodes show to another: `depersonalised`, `strict`, `none` or `whole`."""
        return self.components.sharer.sharing

    @sharing.setter
    def sharing(self, way: Sharing) -> None:
        self.components.sharer.set_sharing(way)

    @property
    def daily_budget(self) -> float | None:
        """The most dollars that all processes may spend on models in a day (UTC), or None. Kept in the db."""
        return self.components.jobs.budget.daily_budget

    @daily_budget.setter
    def daily_budget(self, dollars: float | None) -> None:
        self.components.jobs.budget.set(dollars)

    # Looking

    def get(self, episode_id: str) -> StoredEpisode:
        """Return an episode whole, with its owner's details.

        Raises:
            NotFoundError: There is no such episode.
        """
        with self.components.catalog.read() as transaction:
            return transaction.episodes.get(episode_id)

    def list(
        self,
        *,
        matching: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        **where: Unpack[Listing],
    ) -> builtins.list[StoredEpisode]:
        """Return whole episodes, newest first, flagged and retired ones included.

        `matching` keeps those that have a phrase, or call a tool of that name.
        """
        filters = arguments.to_filters(where, Listing)
        with self.components.catalog.read() as transaction:
            if matching is None:
                return transaction.episodes.listing(filters, limit, offset)
            found = transaction.browsing.matching(filters, matching)
            return builtins.list(itertools.islice(found, offset, None if limit is None else offset + limit))

    def count(self, **where: Unpack[Listing]) -> int:
        """Return the number of episodes that pass the filters."""
        with self.components.catalog.read() as transaction:
            return transaction.episodes.count(arguments.to_filters(where, Listing))

    def conversation(self, conversation_id: str, *, scope: str = DEFAULT_SCOPE) -> Conversation:
        """Return a conversation's or task's status, with the reason for it.

        Raises:
            NotFoundError: The scope has none with that id.
        """
        with self.components.catalog.read() as transaction:
            return transaction.conversations.named(scope, conversation_id)

    def transcript(self, conversation_id: str, *, scope: str = DEFAULT_SCOPE) -> Transcript | TaskLog | None:
        """Return the redacted transcript, or a task's log; None once it has been pruned.

        Raises:
            NotFoundError: The scope has none with that id.
        """
        with self.components.catalog.read() as transaction:
            key = transaction.conversations.named(scope, conversation_id).key
            if transcript := transaction.transcripts.get(key):
                return transcript
            entries = transaction.tasks.entries(key)
        return TaskLog(id=conversation_id, scope=scope, entries=entries) if entries else None

    def status(self, *, scope: str | None = None) -> MemoryStatus:
        """Return the counts of conversations and episodes, their cost, and what holds extraction up.

        It covers every scope unless one is given.
        """
        return self.components.jobs.status(scope)

    @property
    def store(self) -> "BaseStore":
        """The LangGraph store that holds the active episodes."""
        return self.components.catalog.open_store()

    @property
    def chat_model(self) -> "BaseChatModel":
        """The LangChain chat model that writes the episodes, loaded now if need be."""
        return self.components.model.chat

    # Correcting

    def update(
        self,
        episode_id: str,
        content: Mapping[str, Any] | None = None,
        *,
        outcome: Outcome | None = None,
        takeaway: str | None = None,
        avoid: str | None = None,
        steps: Sequence[Step | Mapping[str, Any]] | None = None,
        state: EpisodeState | None = None,
        approved: bool | None = None,
        tags: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        based_on: StoredEpisode | None = None,
    ) -> StoredEpisode:
        """Change the given fields and return the episode. What a person decided survives reprocessing.

        `steps` replaces all steps, and `metadata` is merged. `state="active"` restores a retired episode as
        it was, with its flag. `based_on` is the episode as you read it.

        Raises:
            NotFoundError: There is no such episode.
            InputError: The change does not fit the schema.
            ConflictError: Its texts, steps, tags or outcome have changed since `based_on`.
        """
        texts = {"content": content, "takeaway": takeaway, "avoid": avoid, "steps": steps}
        labels = {
            "outcome": outcome,
            "state": state,
            "approved": approved,
            "tags": tags,
            "metadata": metadata,
        }
        return self.components.corrections.update(
            episode_id, validated(Correction, **texts, **labels), based_on
        )

    def set_outcome(
        self, conversation_id: str, outcome: Outcome, *, scope: str = DEFAULT_SCOPE, reason: str | None = None
    ) -> builtins.list[StoredEpisode]:
        """Report how a conversation really went (a rating, a reopened ticket), and return its episodes.

        Raises:
            NotFoundError: The scope has no such conversation.
        """
        return self.components.corrections.set_outcome(scope, str(conversation_id), outcome, reason)

    def retire(
        self,
        matching: str | Contradiction,
        *,
        reason: str | None = None,
        dry_run: bool = False,
        **where: Unpack[Listing],
    ) -> Retired:
        """Take every episode and lesson that has a phrase, or calls a tool of that name, out of recall.

        Returns the list of episodes, which also has `lessons`, and the `id` that `restore` takes.

        Args:
            matching: Whole words, in any case. One of `lessons.contradictions()` stands for its older side.
            reason: Kept as each record's `state_reason`.
            dry_run: Only find them.
        """
        filters = arguments.to_filters(where, Listing)
        return self.components.corrections.retire(matching, filters, reason, dry_run)

    def restore(self, retired: Retired | str) -> Retired:
        """Undo a `retire`, given its result or that result's `id`, and return what came back."""
        return self.components.corrections.restore(retired)

    def delete(self, episode_id: str) -> None:
        """Delete one episode. Its transcript stays, and no later extraction writes that case again.

        Raises:
            NotFoundError: There is no such episode.
        """
        self.components.corrections.delete(episode_id)

    def forget(
        self, *, conversation_id: str = NOT_GIVEN, user: str = NOT_GIVEN, scope: str = NOT_GIVEN
    ) -> Removed:
        """Erase a conversation, a user or a scope for good, and return how much was removed.

        A conversation is looked for in `scope`, or else in "default". `user` spans all scopes without one.

        Raises:
            InputError: Nothing is named, both a conversation and a user are, or an argument is None or empty.
        """
        chosen = selection(**arguments.to_given_ids(conversation_id=conversation_id, user=user, scope=scope))
        if not (chosen.key or chosen.user):
            log.warning("Forgetting the whole scope %s, since no user or conversation was named.", scope)
        removed = self.components.eraser.forget(chosen)
        if chosen.key and not removed.conversations:
            log.warning("Scope %s has no conversation %s. Is it in another?", chosen.scope, conversation_id)
        return removed

    def prune(
        self, *, keep_transcripts: timedelta | None = None, keep_episodes: timedelta | None = None
    ) -> Removed:
        """Drop transcripts, or whole conversations, older than these periods, and return how many.

        Raises:
            InputError: Neither period is given.
        """
        return self.components.eraser.prune(*arguments.to_cutoffs(keep_transcripts, keep_episodes))

    # Moving

    def export_to(self, path: str | os.PathLike[str], *, scope: str | None = None) -> int:
        """Write everything as JSON Lines (`-` is standard output), and return the number of records.

        Raises:
            InputError: The file cannot be written.
        """
        return export_file(self.components.catalog, path, scope)

    def import_from(self, path: str | os.PathLike[str]) -> Imported:
        """Add an export's records, and return the counts. What the db has, or has forgotten, is skipped.

        `problems` names what was left out: a damaged line, an id that is taken, or a file's missing end.

        Raises:
            InputError: The file is not an export.
            SetupError: It comes from a newer release, or has another schema.
        """
        return self.components.importer.import_file(path)

    def adopt(
        self,
        store: "BaseStore",
        namespace: Sequence[str],
        *,
        scope: str = DEFAULT_SCOPE,
        outcome: Outcome = "unknown",
    ) -> Imported:
        """Take over the episodes under a namespace prefix, such as the LangMem recipe's, with no model call.

        In `namespace`, `{user}` and `{scope}` say what a label is, and `*` stands for any. `outcome` is
        assumed for items that have none. Items that do not fit the schema are listed in `problems`.
        """
        return self.components.adopter.adopt(store, namespace, scope, outcome)

    def republish(self) -> int:
        """Put all that is active into the store again, after it has lost its items. Returns their number."""
        return self.components.catalog.republish()

    def reindex(self, embeddings: "Embeddings | str") -> int:
        """Move the db to another embedding model, and return the number of episodes embedded.

        Recall uses the old model until the switch.
        """
        return self.components.index.reindex(embeddings)

    def close(self) -> None:
        """Close connections. The next call opens them again."""
        self.components.catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    aextract = async_twin(extract)
    asubmit = async_twin(submit)
    adrain = async_twin(drain)
    arecall = async_twin(recall)
    afeedback = async_twin(feedback)
    aget = async_twin(get)
    alist = async_twin(list)
    acount = async_twin(count)
    aupdate = async_twin(update)
    aset_outcome = async_twin(set_outcome)
    adelete = async_twin(delete)
    aforget = async_twin(forget)
