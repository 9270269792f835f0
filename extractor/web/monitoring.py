"""`/healthz` and Prometheus `/metrics`."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPMethod

from fastapi import APIRouter, Request, Response
from prometheus_client import Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from extractor.errors import StorageError
from extractor.records import utc_now
from extractor.records.report import MemoryStatus
from extractor.web.api import BEARER, FAILURES
from extractor.web.caller import Admitted
from extractor.web.shapes import Health

_PLAIN_TEXT = {"content": {"text/plain": {"schema": {"type": "string"}}}}

log = logging.getLogger(__name__)

router = APIRouter()


@router.get("/healthz", responses={503: {"model": Health, "description": "One of the two has failed."}})
def health(request: Request, response: Response) -> Health:
    """Needs no token, so it gives no counts and no causes."""
    found = Health(database="ok", worker=request.app.state.background.state)
    try:
        with request.app.state.memory.components.catalog.read() as transaction:
            transaction.outbox.has_untried()
    except StorageError as error:
        log.error("%s", error)
        found.database = "failing"
    if found.database == "failing" or found.worker == "halted":
        response.status_code = 503
    return found


@router.get(
    "/metrics", response_class=Response, dependencies=[BEARER], responses={200: _PLAIN_TEXT, **FAILURES}
)
def metrics(caller: Admitted, request: Request) -> Response:
    """Of every scope, or of the token's own."""
    state = request.app.state
    counts = _Counts(caller.memory.status(scope=caller.limit), state.background.state == "halted")
    # Request figures mix all tenants' traffic.
    traffic = generate_latest(state.request_seconds) if caller.limit is None else b""
    return Response(generate_latest(counts) + traffic, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def request_histogram() -> Histogram:
    labels = ("method", "route", "status")
    return Histogram("episodes_http_request_duration_seconds", "Time to answer.", labels, registry=None)


class Timing:
    """Middleware that measures how long each answer takes to begin."""

    def __init__(self, app: ASGIApp, seconds: Histogram) -> None:
        self._app = app
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def send_timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Only labels from a fixed set: a path would put ids into the metrics.
                method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
                route = getattr(scope.get("route"), "path_format", "other")
                self._seconds.labels(method, route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, send_timed)


@dataclass
class _Counts(Collector):
    status: MemoryStatus
    is_halted: bool

    def collect(self) -> Iterator[Metric]:
        status = self.status
        conversations = GaugeMetricFamily("episodes_conversations", "By status.", labels=["status"])
        for name in ("pending", "stored", "skipped", "failed"):
            conversations.add_metric([name], getattr(status, name))
        records = GaugeMetricFamily("episodes_records", "Episodes by state.", labels=["state"])
        records.add_metric(["active"], status.episodes - status.flagged - status.retired)
        records.add_metric(["flagged"], status.flagged)
        records.add_metric(["retired"], status.retired)
        tokens = CounterMetricFamily("episodes_model_tokens", "Tokens used.", labels=["direction"])
        tokens.add_metric(["input"], status.input_tokens)
        tokens.add_metric(["output"], status.output_tokens)
        yield from (conversations, records, tokens)
        yield CounterMetricFamily("episodes_model_calls", "Calls to the model.", status.calls)
        yield CounterMetricFamily("episodes_model_cost_dollars", "At list price.", status.cost)
        waited = (utc_now() - status.oldest_pending).total_seconds() if status.oldest_pending else 0
        yield GaugeMetricFamily("episodes_oldest_pending_seconds", "The longest wait in the queue.", waited)
        yield GaugeMetricFamily("episodes_unpublished_changes", "Not yet in the store.", status.unpublished)
        yield GaugeMetricFamily("episodes_workers", "Workers alive, in any process.", status.workers)
        yield GaugeMetricFamily("episodes_worker_halted", "1 if this server's worker halted.", self.is_halted)
