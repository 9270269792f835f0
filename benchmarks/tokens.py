"""Input sent to the provider beside the LangMem recipe, what of the transcript arrives, and what is masked.

python -m benchmarks.tokens DATA
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.common import load
from benchmarks.langmem_recipe import request_sizes
from extractor import EpisodeManager
from tests.provider import MODEL, Provider, tokens_in


def squeezed(text):
    return re.sub(r"\W", "", text.lower())


def personal_values(run):
    """What the airline's own user record holds."""
    for message in run["messages"]:
        if message.get("name") == "get_user_details" and message["content"].startswith("{"):
            user = json.loads(message["content"])
            yield from (user["email"], user["dob"], user["address"]["address1"], user["name"]["last_name"])


def needed_texts(transcript):
    """What the model must get to see: the user's words, the errors, and the name of each call."""
    messages = transcript.messages
    texts = [m.content for m in messages if m.role == "user" or m.content.startswith("Error")]
    return texts + [call.name for message in messages for call in message.tool_calls]


def main():
    runs = load(Path(sys.argv[1], "tau-runs.jsonl.gz"))
    our_tokens = 0
    kept = []
    leaked = []
    with Provider() as server, tempfile.TemporaryDirectory() as folder:
        os.environ.update(server.environment)
        recipe_tokens = sum(request_sizes(runs, server))
        with EpisodeManager(MODEL, db=folder) as memory:
            for run in runs:
                server.requests.clear()
                memory.extract(run["messages"], conversation_id=run["id"])
                our_tokens += sum(map(tokens_in, server.requests))
                stored = memory.transcript(run["id"])
                sent = squeezed(server.sent)
                kept += [squeezed(text) in sent for text in needed_texts(stored)]
                everything = server.sent + stored.model_dump_json()
                for value in personal_values(run):
                    leaked.append(bool(re.search(rf"\b{re.escape(value)}\b", everything)))
    result = {
        "recipe_tokens": recipe_tokens,
        "our_tokens": our_tokens,
        "ratio": round(our_tokens / recipe_tokens, 3),
        "kept": round(sum(kept) / len(kept), 3),
        "personal_values": len(leaked),
        "leaked": sum(leaked),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
