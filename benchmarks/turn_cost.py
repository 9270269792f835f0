"""CPU time that the middleware adds to one turn, in a short thread and in a long one.

python -m benchmarks.turn_cost [--turns 20 2000]

The same agent without memory runs in alternation, and its own time is subtracted. That is a difference of
two noisy figures, so the middleware's calls are also timed by themselves.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from contextlib import closing

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import HumanMessage, convert_to_messages

from benchmarks.common import chats
from extractor import EpisodeManager, EpisodeMiddleware
from extractor.testing import ScriptedModel

EPISODES = 200
REPEATS = 15


class Idle(AgentMiddleware):
    """Does nothing in the hooks that our middleware has, so that the baseline's graph has the same steps."""

    def before_agent(self, state, runtime):
        return None

    def wrap_model_call(self, request, handler):
        return handler(request)

    def after_agent(self, state, runtime):
        return None


class Timed(EpisodeMiddleware):
    """Adds up the calling thread's CPU time during its hooks, less that of the model call."""

    seconds = 0.0

    def wrap_model_call(self, request, handler):
        def untimed(request):
            self.seconds += time.thread_time()
            response = handler(request)
            self.seconds -= time.thread_time()
            return response

        self.seconds -= time.thread_time()
        response = super().wrap_model_call(request, untimed)
        self.seconds += time.thread_time()
        return response

    def after_agent(self, state, runtime):
        self.seconds -= time.thread_time()
        super().after_agent(state, runtime)
        self.seconds += time.thread_time()


class Dialogue:
    """An agent, and a history that grows by one turn at each call."""

    def __init__(self, middleware, turns):
        self.model = ScriptedModel("I am sorry to hear that. What is the order number?")
        self.agent = create_agent(self.model, middleware=[middleware])
        self.config = {"configurable": {"thread_id": f"thread of {turns}"}}
        said = [message for chat in chats(turns // 2) for message in chat["messages"][:4]]
        self.history = convert_to_messages(said)

    def turn(self, text):
        """CPU seconds: of the whole process, and of the threads other than this one."""
        gc.collect()
        started = time.process_time()
        own = time.thread_time()
        state = self.agent.invoke({"messages": [*self.history, HumanMessage(text)]}, self.config)
        self.history = state["messages"]
        spent = time.process_time() - started
        return spent, spent - (time.thread_time() - own)


def measure(memory, turns):
    with closing(Timed(memory, user="u7", worker=False, timeout=600)) as middleware:
        bare = Dialogue(Idle(), turns)
        helped = Dialogue(middleware, turns)
        rows = []
        for chat in chats(REPEATS + 1, start=10_000):
            text = chat["messages"][0]["content"]
            middleware.seconds = 0.0
            agent, _ = bare.turn(text)
            whole, background = helped.turn(text)
            rows.append((agent, whole - agent, middleware.seconds + background))
    assert "Past episodes" in helped.model.requests[-1][0].text
    assert len(memory.transcript(f"thread of {turns}").messages) == len(helped.history)
    # The first turn is left out, because it alone stores the whole history.
    medians = (round(1000 * statistics.median(column), 1) for column in zip(*rows[1:], strict=True))
    return dict(zip(("agent_ms", "added_ms", "in_hooks_ms"), medians, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs=2, default=[20, 2000])
    turns = parser.parse_args().turns
    gc.disable()  # A collection would fall on one side or the other by chance.
    with tempfile.TemporaryDirectory() as folder, EpisodeManager("verbatim", db=folder) as memory:
        memory.extract_many(chats(EPISODES, start=5000))
        gc.freeze()
        short, long = (measure(memory, count) for count in turns)
    ratios = {name: round(long[name] / short[name], 2) for name in ("added_ms", "in_hooks_ms")}
    print(json.dumps({"turns": turns, "short": short, "long": long, "ratio": ratios}))


if __name__ == "__main__":
    main()
