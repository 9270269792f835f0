"""Every prompt is a Markdown file in `prompts/`, with `$name` for what is filled in."""

import functools
from importlib.resources import files
from string import Template


@functools.cache
def prompt_text(name: str) -> str:
    return files("extractor.prompts").joinpath(f"{name}.md").read_text(encoding="utf-8").strip()


def prompt(name: str, /, **values: object) -> str:
    return Template(prompt_text(name)).substitute(values).strip()
