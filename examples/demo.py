"""The main job, end to end: extract five conversations, recall for a new complaint, and answer it."""

import logging
import os
import tempfile
import time
from pathlib import Path

from rich.console import Console

from extractor import EpisodeManager
from extractor.readers import read

COMPLAINT = "I ordered a lamp two weeks ago and the parcel still has not arrived. Can you help?"

console = Console(highlight=False, markup=False)
logging.basicConfig(format="%(message)s")
logging.getLogger("extractor").setLevel(logging.INFO)

if os.environ.get("GROQ_API_KEY"):
    model = "groq:openai/gpt-oss-120b"
    console.print(f"GROQ_API_KEY is set, so this uses {model}.")
else:
    model = "local"
    console.print("GROQ_API_KEY is not set, so this uses a small model on this machine: SmolLM2-1.7B.")

with tempfile.TemporaryDirectory() as folder, EpisodeManager(model, db=folder) as memory:
    chat_model = memory.chat_model
    console.rule("1. Finished conversations become episodes")
    for number, transcript in enumerate(read([Path(__file__).parent.parent / "fixtures/support.jsonl"]), 1):
        started = time.monotonic()
        with console.status(f"Extracting conversation {number} of 5"):
            report = memory.extract(transcript)
        seconds = time.monotonic() - started
        console.print(
            f"{report.conversation_id}: {report.status} in {seconds:.0f} s. {report.reason or ''}",
            style="bold",
        )
        for episode in report.episodes:
            fields = {
                **episode.content,
                "outcome": episode.outcome,
                "avoid": episode.avoid,
                "flagged": episode.state_reason,
            }
            console.print("".join(f"  {name:<12}{text}\n" for name, text in fields.items() if text))

    console.rule("2. A new complaint recalls the similar ones")
    found = memory.recall(COMPLAINT, k=1)
    block = found.as_prompt()
    console.print(f"Customer: {COMPLAINT}\n\n{block}")

    console.rule("3. The model answers with that block in its prompt")
    system = (
        f"{block}\n\nYou are a shop's support agent. In two sentences, tell the customer what you will do."
    )
    with console.status("Answering"):
        answer = chat_model.invoke([("system", system), ("user", COMPLAINT)])
    console.print(f"Agent: {answer.text}")
