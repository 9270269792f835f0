"""Memory around the plain Groq SDK, with no agent framework. Needs GROQ_API_KEY."""

import logging
from datetime import timedelta

from groq import Groq

from extractor import EpisodeManager, ExtractorError

memory = EpisodeManager()
client = Groq()


def chat(conversation_id, history, text):
    history.append({"role": "user", "content": text})
    try:
        examples = memory.recall(history, conversation_id=conversation_id).as_prompt()
    except ExtractorError:
        logging.exception("Going on without memory")
        examples = ""
    system = {"role": "system", "content": f"You are a shop's support agent.\n\n{examples}"}
    reply = client.chat.completions.create(model="openai/gpt-oss-120b", messages=[system, *history])
    history.append({"role": "assistant", "content": reply.choices[0].message.content})
    try:
        # Each submit replaces the last and restarts the wait, so the chat is extracted once.
        memory.submit(history, conversation_id=conversation_id, after=timedelta(minutes=10))
    except ExtractorError:
        logging.exception("This turn was not recorded")
    return history[-1]["content"]


with client, memory.worker():
    print(chat("monday", [], "My parcel is a week late."))
    memory.drain()  # Only so that this short script need not wait ten minutes.
    print(chat("tuesday", [], "My parcel has not arrived yet."))
