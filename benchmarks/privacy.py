"""Both sides of redaction and of sharing: details that leak, and ordinary words that are masked.

python -m benchmarks.privacy DATA
"""

import base64
import json
import random
import re
import string
import sys
import tempfile
from collections import Counter
from pathlib import Path

from stdnum import iban, luhn

from benchmarks.common import load
from extractor import EpisodeManager
from extractor.privacy.redact import Redactor
from extractor.readers.messages import decode_messages
from extractor.sharing import stored_copy
from extractor.text.strings import strings_in

WORD = re.compile(r"[^\W_]+")
ADDRESS = re.compile(r"[\w.+-]+@(?:[\w-]+\.)+(?!png\b)[a-z]{2,}")
SETS_A_PASSWORD = re.compile(r"""(?im)^.*(?:passw(?:or)?d["']?\]? ?[:=]|://\S*:\S*@).*$""")
SURROUNDINGS = [
    "{}",
    "It is {}.",
    "({})",
    "7,{},42",
    "see:{}!",
    "**{}**",
    "请用{}谢谢",
    "これは{}です",
    "ใช้{}ครับ",
]


def planted_details(chance):
    """Yields each detail's kind, the text to plant, and the part of it that must not survive."""

    def some(count, alphabet=string.digits):
        return "".join(chance.choices(alphabet, k=count))

    card = f"4{some(14)}"
    card += luhn.calc_check_digit(card)
    account = some(18)
    key = some(40, string.ascii_letters + string.digits)
    password = some(chance.randint(6, 14), chance.choice([string.ascii_lowercase, key, f"{key}!%*+-"]))
    basic = base64.b64encode(f"app:{password}".encode()).decode()
    plain = {
        "email": f"{some(7, string.ascii_lowercase)}@example.org",
        "card": " ".join(re.findall("....", card)) if chance.random() < 0.5 else card,
        "iban": f"DE{iban.calc_check_digits(f'DE00{account}')}{account}",
        "phone": chance.choice([f"+44 20 7{some(3)} {some(4)}", f"415-555-{some(4)}", f"+86138{some(8)}"]),
        "national id": f"2{some(2)}-{some(2)}-{some(4)}",
    }
    for kind, value in plain.items():
        wide = "".join(chr(ord(letter) + 0xFEE0) if letter.isdigit() else letter for letter in value)
        value = chance.choice([value, value, wide, value.replace(" ", "\u00a0")])
        yield kind, value, value
    yield "key", f"{chance.choice(['gsk_', 'ghp_', 'sk-'])}{key}", key
    yield "key", f"Authorization: Basic {basic}", basic
    form = chance.choice(["DB_PASSWORD={}", "redis://:{}@cache", 'password: "{}"', "my password is {}"])
    yield "password", form.format(password), password


def before_and_after(raw):
    """The messages as they were, and as they are redacted."""
    messages = decode_messages(raw)
    redactor = Redactor()
    redactor.learn(messages)
    return messages, redactor.messages(messages)


def text_of(messages):
    arguments = (text for m in messages for call in m.tool_calls for text in strings_in(call.arguments))
    return "\n".join([*(message.content for message in messages), *arguments])


def details_leaked(data):
    chance = random.Random(0)
    planted = Counter()
    leaked = Counter()
    for chat in load(data / "star-memory.jsonl.gz")[:500]:
        details = list(planted_details(chance))
        for _, value, _ in details:
            chance.choice(chat["messages"])["content"] += f" {chance.choice(SURROUNDINGS).format(value)}"
        after = text_of(before_and_after(chat["messages"])[1])
        planted.update(kind for kind, _, _ in details)
        leaked.update(kind for kind, _, secret in details if secret in after)
    print(f"Redaction: {leaked.total()} of {planted.total():,} planted details leaked {dict(leaked) or ''}")


def words_masked(data):
    """A masked word is ordinary unless it is in an e-mail address, or on a line that sets a password."""
    total = 0
    masked = Counter()
    ordinary = Counter()
    for run in load(data / "coding-runs.jsonl.gz"):
        before, after = (ADDRESS.sub("", text_of(side)) for side in before_and_after(run["messages"]))
        total += len(WORD.findall(before))
        masked += lost_words(before, after)
        ordinary += lost_words(SETS_A_PASSWORD.sub("", before), SETS_A_PASSWORD.sub("", after))
    for label, words in (("ordinary words", ordinary), ("words, with the tests' passwords,", masked)):
        rate = words.total() / total * 10_000
        print(
            f"Redaction: {words.total()} {label} masked among {total:,} in coding runs, {rate:.2f} in 10,000"
        )
        print(f"  most often: {words.most_common(8)}")


def lost_words(before, after):
    return Counter(WORD.findall(before)) - Counter(WORD.findall(after))


def airline_details(run):
    """What the tools returned about the customer."""
    results = " ".join(message["content"] for message in run["messages"] if message["role"] == "tool")
    fields = "first_name|last_name|city|address1|zip|dob|email"
    fields += "|user_id|reservation_id|payment_id|origin|destination"
    return set(re.findall(rf'"(?:{fields})": "([^"]+)"', results))


def dialogue_details(chat):
    """The first names that the users were given, each shared by dozens of them, and long numbers."""
    said = " ".join(message["content"] for message in chat["messages"] if message["role"] == "user")
    return set(
        re.findall(r"\b(?:[Jj]ohn|[Aa]ngela|[Bb]en|Mark|[Aa]lexis|[Ss]arah|[Bb]rian|[Jj]ane|\d{4,})\b", said)
    )


def shared(name, conversations, details_of):
    """Each conversation is another user's, and redaction is off, so that sharing is measured alone."""
    records = [
        {"id": one["id"], "messages": one["messages"], "user": f"u{number}", "outcome": "success"}
        for number, one in enumerate(conversations)
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        EpisodeManager("verbatim", db=folder, redact=False) as memory,
    ):
        memory.extract_many(records)
        episodes = memory.list(limit=None)
        together = [memory.components.sharer.show("a stranger", [one]).episodes[0] for one in episodes]
    details = {one["id"]: details_of(one) for one in conversations}
    alone = list(map(stored_copy, episodes))
    for label, copies in ((f"{len(episodes)} users", together), ("each episode alone", alone)):
        tally = Counter()
        for episode, copy in zip(episodes, copies, strict=True):
            texts = copy.model_dump(include={"content", "steps"}) if copy else {}
            shown = json.dumps(texts, ensure_ascii=False)
            own = details[episode.conversation_id]
            tally["details"] += len(own)
            tally["leaked"] += sum(bool(re.search(rf"\b{re.escape(value)}\b", shown)) for value in own)
            tally["withheld"] += copy is None
            replies = Counter(re.findall(r"\b[a-z]{2,}\b", " ".join(step.text for step in episode.steps)))
            kept = Counter(WORD.findall(" ".join(step.text for step in copy.steps) if copy else ""))
            tally["words"] += replies.total()
            tally["kept"] += (replies & kept).total()
        print(
            f"Sharing, {name}, {label}: {tally['leaked']} of {tally['details']:,} details leaked, "
            f"{tally['kept'] / tally['words']:.1%} of the replies' lower-case words kept, "
            f"{tally['withheld']} episodes withheld"
        )


def main():
    data = Path(sys.argv[1])
    details_leaked(data)
    words_masked(data)
    shared("STAR", load(data / "star-memory.jsonl.gz")[1::3], dialogue_details)
    shared("tau-bench", load(data / "tau-runs.jsonl.gz"), airline_details)


if __name__ == "__main__":
    main()
