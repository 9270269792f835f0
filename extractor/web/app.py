"""Put the routes and their guards together."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.staticfiles import StaticFiles

from extractor.manager import EpisodeManager
from extractor.web import api, monitoring
from extractor.web.background import Background
from extractor.web.commands import Commands
from extractor.web.failures import MAX_BODY_BYTES, answer_failures
from extractor.web.guard import Guard
from extractor.web.pages import adding, episode, episodes, lessons, overview, queue, review, sign_in, trying
from extractor.web.tokens import Tokens


def create_app(
    memory: EpisodeManager, tokens: Tokens, background: Background, commands: Commands | None = None
) -> FastAPI:
    request_seconds = monitoring.request_histogram()
    app = FastAPI(
        title="Episode Extractor",
        summary="Episodic memory for LLM agents: finished conversations in, few-shot examples out.",
        version=version("episode-extractor"),
        # FastAPI's documentation pages load from a CDN, and its telemetry logs quote rejected values.
        docs_url=None,
        redoc_url=None,
        telemetry={"logs": False},
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(monitoring.Timing, request_seconds),
            Middleware(Guard, memory, tokens),
            # The guard refuses a declared length; this counts the bytes of a chunked body.
            Middleware(RequestBodyLimitMiddleware, MAX_BODY_BYTES),
        ],
    )
    app.state.memory = memory
    app.state.tokens = tokens
    app.state.background = background
    app.state.commands = commands or Commands({"db": memory.components.catalog.location})
    app.state.request_seconds = request_seconds
    answer_failures(app)
    app.include_router(api.router)
    app.include_router(monitoring.router)
    for page in (overview, episodes, episode, lessons, review, queue, adding, trying, sign_in):
        app.include_router(page.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("extractor.web", "static")]))
    return app
