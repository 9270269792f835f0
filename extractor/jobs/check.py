"""Try each part of a set-up once. No episode is stored, and a new db is not tied to these settings."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from extractor.errors import ExtractorError, ModelError
from extractor.llm.failures import UnavailableError, UnusableReplyError
from extractor.llm.meter import Meter
from extractor.pipeline.accept.acceptor import Accepted
from extractor.pipeline.configuration import SCHEMA_SETTING, Configuration
from extractor.pipeline.run import Pipeline
from extractor.recall.index import RecallIndex
from extractor.records import DEFAULT_SCOPE, Message, StoredEpisode, Transcript, utc_now
from extractor.records.conversation import Conversation
from extractor.records.report import CheckedPart, Checkup
from extractor.storage.catalog import Catalog
from extractor.text.strings import count

LONGEST_WAIT = timedelta(seconds=10)

_TURNS = (
    ("user", "My desk lamp arrived with a cracked shade. Can I get another one?"),
    ("assistant", "I am sorry about that. Is the lamp itself working, or is only the shade damaged?"),
    ("user", "The lamp works. It is only the shade."),
    ("assistant", "Then you need not send it back. I have ordered a new shade for you, free of charge."),
    ("user", "That is perfect, thank you."),
)


def check_setup(pipeline: Pipeline, index: RecallIndex) -> Checkup:
    """Try the db, store, embedder, schema and model in turn."""
    configuration = pipeline.configuration
    meter = Meter(on_wait=_refuse_long_wait)
    episodes: list[StoredEpisode] = []
    parts: list[CheckedPart] = []
    attempts: dict[str, Callable[[], str]] = {
        "db": lambda: _write_to(configuration.catalog),
        "store": configuration.catalog.store.try_out,
        "embedder": index.describe_model,
        "schema": lambda: _describe_schema(configuration),
        "model": lambda: _extract_sample(pipeline, meter, episodes),
    }
    for name, attempt in attempts.items():
        try:
            parts.append(CheckedPart(name=name, works=True, detail=attempt()))
        except ExtractorError as error:
            parts.append(CheckedPart(name=name, works=False, detail=str(error)))
            if name == "db":
                break
    model = configuration.model
    has_answered = meter.usage.calls > 0
    return Checkup(
        works=all(part.works for part in parts),
        parts=parts,
        episodes=episodes,
        form=next(iter(model.accepted_forms.values()), None),
        tokens_per_minute=model.pacer.token_limit,
        largest_request=model.largest_request if has_answered else None,
        output_limit=model.output_room if has_answered else None,
        usage=meter.usage,
    )


def _write_to(catalog: Catalog) -> str:
    with catalog.write() as transaction:
        transaction.settings.put("checked_at", utc_now().isoformat())
    return f"{catalog} can be written."


def _describe_schema(configuration: Configuration) -> str:
    with configuration.catalog.read() as transaction:
        is_settled = transaction.settings.get(SCHEMA_SETTING)
    schema = (configuration.checked_recipe() if is_settled else configuration.recipe).schema
    return f"{schema.name} has {count(len(schema.fields), 'field')}."


def _extract_sample(pipeline: Pipeline, meter: Meter, episodes: list[StoredEpisode]) -> str:
    name = pipeline.configuration.model.name
    started = time.monotonic()
    try:
        episodes += pipeline.preview(_sample(), meter)
    except UnavailableError as error:
        raise ModelError(f"{error} Check the network, any proxy and the provider's status.") from None
    except UnusableReplyError as error:
        raise ModelError(f"{error} Try a larger model or a simpler schema.") from None
    if not episodes:
        raise ModelError(
            f"{name} answered, but found no episode in a chat about a damaged lamp. "
            "If your instructions or schema are for other subjects, extract a log of your own."
        )
    return f"{name} wrote {count(len(episodes), 'episode')} in {time.monotonic() - started:.1f} s."


def _refuse_long_wait(cause: str, next_try_at: datetime) -> None:
    if next_try_at > utc_now() + LONGEST_WAIT:
        raise ModelError(f"{cause} Check again after {next_try_at:%H:%M:%S} UTC.") from None


def _sample() -> Accepted:
    now = utc_now()
    messages = [Message.model_validate({"role": role, "content": text}) for role, text in _TURNS]
    row = Conversation(id="check", scope=DEFAULT_SCOPE, occurred_at=now, submitted_at=now, due_at=now)
    return Accepted(row, Transcript(id="check", scope=DEFAULT_SCOPE, messages=messages))
