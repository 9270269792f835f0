"""The chat template that keeps SmolLM3 from thinking aloud, which would take minutes on a CPU."""

from pathlib import Path

# Its own template also puts today's date in front of every prompt, and obeys `/think` in the instructions.
CHAT_WITHOUT_THINKING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'system' %}Reasoning Mode: /no_think\n\n{% endif %}"
    "{% if message.role == 'assistant' %}<think>\n\n</think>\n{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n{% endif %}"
)


def template_for(path: Path) -> str | None:
    """None keeps the file's own template."""
    with path.open("rb") as file:
        # A GGUF file names its architecture first.
        return CHAT_WITHOUT_THINKING if b"smollm3" in file.read(128) else None
