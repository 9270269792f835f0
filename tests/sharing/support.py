from extractor.testing import ScriptedModel
from tests.samples import written


def seen(memory, said=(), viewer="stranger", owner="u1"):
    """The owner's latest episode as the viewer sees it, or None if it is withheld."""
    (copy,) = memory.components.sharer.show(viewer, memory.list(user=owner)[:1], said=said).episodes
    return copy


def replies(copy):
    return [step.text for step in copy.steps if step.kind == "reply"]


def remembered(make, messages, answer=None, **about):
    """A memory with one conversation of u1's: verbatim, or with a capable model's `answer`.

    Redaction is off, so that what is missing was removed by sharing.
    """
    memory = make("verbatim" if answer is None else ScriptedModel(written(**answer)), redact=False)
    memory.extract(messages, **{"user": "u1", "outcome": "success"} | about)
    return memory
