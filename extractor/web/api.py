"""The HTTP API, for applications in other languages."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.security import HTTPBearer

from extractor.errors import InputError
from extractor.pipeline.commit.eraser import selection
from extractor.readers.conversation import decode_conversation, owner_warnings
from extractor.readers.messages import decode_messages
from extractor.records import Filters, StoredEpisode
from extractor.records.base import Name, storable
from extractor.records.filters import Cursor
from extractor.records.report import Removed
from extractor.web import shapes
from extractor.web.caller import Admitted, Caller
from extractor.web.rendering import link

# The guard checks the token. This only puts the scheme into the OpenAPI document.
BEARER = Depends(
    HTTPBearer(scheme_name="token", description="Needed if the server has tokens.", auto_error=False)
)
FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": shapes.Failure, "description": "The request is refused, and would be again."},
    "5XX": {"model": shapes.Failure, "description": "The memory is unavailable. Try again."},
}

Id = Annotated[Name, Path()]


async def _only_the_body(request: Request) -> None:
    """Refuse a query string. Ignoring `?scope=` would act on another scope than the caller meant."""
    if request.query_params:
        raise InputError("query string: this route takes none. Put every field in the JSON body.")


NO_QUERY = [Depends(_only_the_body)]

router = APIRouter(prefix="/v1", dependencies=[BEARER], responses=FAILURES)


@router.post("/conversations", status_code=202)
def submit_conversation(
    caller: Admitted,
    record: shapes.NativeRecord,
    options: Annotated[shapes.Submission, Query()],
    response: Response,
) -> shapes.Accepted:
    """Answers once the conversation is durable. It replaces the one with that id, unless `append` is set."""
    fields = {**vars(record), **(record.model_extra or {})}
    transcript = decode_conversation(fields)
    if options.append and not transcript.id:
        raise InputError("id: give the id of the conversation to append to.")
    report = caller.memory.submit(
        transcript, scope=caller.scope(transcript.scope), after=options.after, append=options.append
    )
    name = report.conversation_id
    response.headers["Location"] = link("v1", "conversations", name, scope=report.scope)
    return shapes.Accepted.model_validate(vars(report) | {"id": name, "warnings": owner_warnings(fields)})


@router.get("/conversations/{id:path}")
def get_conversation(
    caller: Admitted, id: Id, where: Annotated[shapes.InScope, Query()]
) -> shapes.ConversationStatus:
    """What became of a conversation or a recorded task, with its episodes."""
    return _status(caller, id, caller.scope(where.scope))


@router.post("/conversations/{id:path}/outcome", dependencies=NO_QUERY)
def set_outcome(caller: Admitted, id: Id, report: shapes.OutcomeReport) -> shapes.ConversationStatus:
    """Report how it really went. This holds for its episodes even if they are not written yet."""
    scope = caller.scope(report.scope)
    caller.memory.set_outcome(id, report.outcome, scope=scope, reason=report.reason)
    return _status(caller, id, scope)


@router.post("/recall", dependencies=NO_QUERY)
def recall(caller: Admitted, asked: shapes.RecallRequest) -> shapes.Recalled:
    """What bears on a situation, and the prompt block. Other users' episodes appear as sharing allows."""
    options = asked.model_dump(exclude={"query", "scope", "max_tokens", "format"})
    scope = caller.scope(asked.scope)
    found = caller.memory.recall(_query(asked.query), scope=scope, record=caller.can_write, **options)
    prompt = found.as_prompt(max_tokens=asked.max_tokens, format=asked.format)
    return shapes.Recalled.model_validate(found.as_dict() | {"prompt": prompt})


@router.get("/episodes")
def list_episodes(caller: Admitted, asked: Annotated[shapes.EpisodeQuery, Query()]) -> shapes.EpisodeList:
    """Newest first, flagged and retired ones included."""
    filters = Filters(
        scope=caller.scope(asked.scope),
        outcomes=tuple(asked.outcome),
        states=tuple(asked.state),
        **asked.model_dump(include={"user", "conversation_id", "approved", "tags", "since", "until"}),
    )
    cursor = Cursor.parse(asked.cursor) if asked.cursor else None
    with caller.read() as db:
        page = db.browsing.page(filters, asked.search, cursor, asked.limit)
    return shapes.EpisodeList(episodes=page.episodes, next_cursor=str(page.older) if page.older else None)


@router.get("/episodes/{id}")
def get_episode(caller: Admitted, id: Id) -> StoredEpisode:
    return caller.episode(id)


@router.post("/episodes/{id}/feedback", dependencies=NO_QUERY)
def give_feedback(caller: Admitted, id: Id, feedback: shapes.Feedback) -> StoredEpisode:
    """Say whether a recalled episode helped."""
    episode = caller.episode(id)
    return caller.memory.feedback(episode.id, feedback.helpful, conversation_id=feedback.conversation_id)


@router.get("/lessons")
def list_lessons(caller: Admitted, asked: Annotated[shapes.LessonQuery, Query()]) -> shapes.LessonList:
    """The current lessons, newest first, or best first with `search`."""
    return shapes.LessonList(
        lessons=caller.memory.lessons.list(asked.search, scope=caller.scope(asked.scope))
    )


@router.post("/forget", dependencies=NO_QUERY)
def forget(caller: Admitted, what: shapes.Forgetting) -> Removed:
    """Erase for good, with everything derived. A later post does not bring it back."""
    # An empty body must be refused before the token's scope is filled in.
    selection(what.conversation_id, what.user, what.scope)
    # A client's unset variable drops `user` from the body, and what is left names a whole tenant.
    if what.whole_scope == bool(what.conversation_id or what.user):
        raise InputError("whole_scope: give either a conversation_id, a user, or whole_scope: true.")
    scope = caller.scope(what.scope) if what.scope else caller.limit
    named = {"conversation_id": what.conversation_id, "user": what.user, "scope": scope}
    return caller.memory.forget(**{name: value for name, value in named.items() if value is not None})


def _status(caller: Caller, conversation_id: str, scope: str) -> shapes.ConversationStatus:
    conversation = caller.memory.conversation(conversation_id, scope=scope)
    with caller.read() as db:
        episodes = db.episodes.of_conversation(conversation.key)
    return shapes.ConversationStatus.model_validate(vars(conversation) | {"episodes": episodes})


def _query(given: object) -> Any:
    if given is None or isinstance(given, str):
        return storable(given)
    if not isinstance(given, list):
        raise InputError("query: must be a text or a list of messages.")
    try:
        return decode_messages(given)
    except InputError as error:
        raise InputError(f"query: {error}") from error
