"""`sharing`."""

from typing import Annotated

import typer

from extractor.cli.invocation import Invocation, command
from extractor.cli.output import print_json, say
from extractor.sharing import Sharing

MEANINGS = {
    "depersonalised": "Other users see an episode with slots such as [name] in place of its owner's details.",
    "strict": (
        "Other users see what a capable model wrote and the names of calls, but no quoted text. "
        "To share those depersonalised, run `episodes sharing depersonalised`."
    ),
    "none": "No user sees another's episodes. To share them, run `episodes sharing depersonalised`.",
    "whole": "Every user sees the others' episodes whole, with all their details.",
}


@command()
def sharing(
    call: Invocation,
    way: Annotated[
        Sharing | None,
        typer.Argument(help="The new setting. Without it, the current one is shown.", show_default=False),
    ] = None,
) -> None:
    """Show or set what one user's episodes show to other users, in the whole db."""
    memory = call.memory(create=way is not None)
    if way is not None:
        memory.sharing = way
    if call.as_json:
        print_json({"sharing": memory.sharing})
    else:
        say(f"Sharing is set to {memory.sharing}. {MEANINGS[memory.sharing]}")
