"""What the local models can do."""

from extractor.llm.profile import Profile


def local_profile(source: str) -> Profile:
    """`source` is what follows `local:` in the model's name."""
    return Profile(
        is_small=True,
        # SmolLM2 tells success from failure no better than chance, and other files are unmeasured.
        can_judge=not source or "smollm3" in source.lower(),
        has_tools=False,
        decodes_json_schema=True,
        takes_output_limit=True,
        largest_request=3_500,
        output_room=512,
        concurrency=1,
    )
