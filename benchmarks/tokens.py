"""Input sent to the provider beside the LangMem recipe, what of the transcript arrives, and what is masked.

python -m benchmarks.tokens DATA
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

from langchain_groq import ChatGroq
from langmem import create_memory_manager

from benchmarks.common import load
from extractor import Episode, EpisodeManager
from tests.provider import MODEL, Provider, tokens_in


def squeezed(text):
    return re.sub(r"\W", "", text.lower())


def personal_values(run):
    """What the airline's own user record holds."""
    for message in run["messages"]:
        if message.get("name") == "get_user_details" and message["content"].startswith("{"):
            user = json.loads(message["content"])
            yield from (user["email"], user["dob"], user["address"]["address1"], user["name"]["last_name"])


def main():
    runs = load(Path(sys.argv[1], "tau-runs.jsonl.gz"))
    kept, leaked = [], []
    with Provider() as server, tempfile.TemporaryDirectory() as folder:
        os.environ.update(server.environment)
        recipe = create_memory_manager(ChatGroq(model=MODEL[5:]), schemas=[Episode])
        for run in runs:
            recipe.invoke({"messages": [{**m, "content": m["content"] or ""} for m in run["messages"]]})
        theirs, ours = sum(map(tokens_in, server.requests)), 0
        with EpisodeManager(MODEL, db=folder) as memory:
            for run in runs:
                server.requests.clear()
                memory.extract(run["messages"], conversation_id=run["id"])
                ours += sum(map(tokens_in, server.requests))
                stored, sent = memory.transcript(run["id"]), squeezed(server.sent)
                needed = [
                    m.content for m in stored.messages if m.role == "user" or m.content.startswith("Error")
                ]
                needed += [call.name for m in stored.messages for call in m.tool_calls]
                kept += [squeezed(text) in sent for text in needed]
                everything = server.sent + stored.model_dump_json()
                leaked += [
                    bool(re.search(rf"\b{re.escape(value)}\b", everything)) for value in personal_values(run)
                ]
    result = {"recipe_tokens": theirs, "our_tokens": ours, "ratio": round(ours / theirs, 3)}
    print(
        json.dumps(
            result
            | {"kept": round(sum(kept) / len(kept), 3), "personal_values": len(leaked), "leaked": sum(leaked)}
        )
    )


if __name__ == "__main__":
    main()
