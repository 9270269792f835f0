"""Memory around the plain Groq SDK, with no agent framework. Needs GROQ_API_KEY."""

from groq import Groq

from extractor import ConversationTracker, EpisodeManager

memory = EpisodeManager()
tracker = ConversationTracker(memory)
client = Groq()


def chat(conversation_id, history, text):
    history.append({"role": "user", "content": text})
    guidance = tracker.before_model(history, conversation_id=conversation_id)
    system = {"role": "system", "content": guidance.added_to("You are a shop's support agent.")}
    messages = [system, *guidance.with_notes(history)]
    reply = client.chat.completions.create(model="openai/gpt-oss-120b", messages=messages)
    history.append({"role": "assistant", "content": reply.choices[0].message.content})
    tracker.after_turn(history, conversation_id=conversation_id)
    return history[-1]["content"]


with client, tracker:
    print(chat("monday", [], "My parcel is a week late."))
    memory.drain()  # Only so that this short script need not wait ten minutes.
    print(chat("tuesday", [], "My parcel has not arrived yet."))
