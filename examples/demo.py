"""Learn from two finished chats, then answer a new customer without and with that memory.

The shop, its app and the code are made up, so no model knows the fix.
Every episode and answer is written live.
"""

import logging
import os
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from extractor import EpisodeManager
from extractor.readers import read

CHATS = Path(__file__).parent.parent / "fixtures/demo.jsonl"
AGENT = "You are the support agent of a lamp shop. Tell the customer what to do, in one or two sentences."
QUESTION = "The lamp you sent me just blinks red. What do I do?"

console = Console(highlight=False, markup=False, emoji=False)


def choose_model():
    if os.environ.get("GROQ_API_KEY"):
        console.print("GROQ_API_KEY is set, so this uses openai/gpt-oss-120b on Groq.")
        return "groq:openai/gpt-oss-120b"
    console.print("GROQ_API_KEY is not set, so this uses a small model on this machine: SmolLM3-3B.")
    return "local"


def learn(memory, chat):
    console.print(f"\nChat {chat.id}", style="bold")
    for message in chat.messages:
        speaker = "Customer" if message.role == "user" else "Agent"
        console.print(f"  {speaker}: {message.content}", style="dim")
    started = time.monotonic()
    with console.status("Writing its episode"):
        report = memory.extract(chat)
    console.print(f"  -> {report.status} in {time.monotonic() - started:.0f} s. {report.reason or ''}")
    for episode in report.episodes:
        console.print(f"  -> {episode.outcome}: {episode.avoid or episode.takeaway or episode.situation}")


def answer(chat_model, system_prompt):
    with console.status("Answering"):
        return chat_model.invoke([("system", system_prompt), ("user", QUESTION)]).text.strip()


def main():
    logging.basicConfig(format="%(message)s")
    logging.getLogger("extractor").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder, EpisodeManager(choose_model(), db=folder) as memory:
        chat_model = memory.chat_model

        console.rule("1. Finished chats become episodes")
        for chat in read([CHATS]):
            learn(memory, chat)

        console.rule("2. A new customer's question recalls the one that matters")
        block = memory.recall(QUESTION, user="new-customer").as_prompt()
        console.print(f"Customer: {QUESTION}\n\n{block or '(Nothing was recalled.)'}\n")

        console.rule("3. The same model answers twice")
        answers = Table("Without memory", "With that block in its prompt", expand=True)
        for column in answers.columns:
            column.ratio = 1
        answers.add_row(answer(chat_model, AGENT), answer(chat_model, f"{AGENT}\n\n{block}"))
        console.print(answers)


if __name__ == "__main__":
    main()
