"""`check`."""

import typer

from extractor.cli.invocation import RECIPE, Invocation, command
from extractor.cli.output import notice, print_json, print_table, say
from extractor.records.report import Checkup
from extractor.text.strings import count, dollars


@command(RECIPE)
def check(call: Invocation) -> None:
    """Try the db, store, embedder and model on one built-in conversation. No episode is stored."""
    call.fall_back_to_local()
    memory = call.memory(create=True)
    notice("Checking. The first run on a machine may download a model.")
    found = memory.check()
    if call.as_json:
        print_json(found)
    else:
        _print(found, is_unpriced=memory.components.model.is_unpriced)
    if not found.works:
        raise typer.Exit(1)


def _print(found: Checkup, is_unpriced: bool) -> None:
    print_table(["", "", ""], [("ok" if p.works else "FAILED", p.name, p.detail) for p in found.parts])
    for episode in found.episodes:
        say()
        fields = {**episode.content, "takeaway": episode.takeaway, "outcome": episode.outcome}
        print_table(["", ""], [(name, value) for name, value in fields.items() if value is not None])
    if (used := found.usage).calls:
        tokens = f"{used.input_tokens:,} tokens in, {used.output_tokens:,} out"
        cost = "no price is known" if is_unpriced else dollars(used.cost)
        per_minute = found.tokens_per_minute
        rows = {
            "Request form": found.form,
            "Rate limit": f"{per_minute:,} tokens a minute" if per_minute else "none reported",
            "Request size": f"up to {found.largest_request:,} tokens, {found.output_limit:,} of them output",
            "Cost": f"{count(used.calls, 'call')}, {tokens}, {cost}",
        }
        say()
        print_table(["", ""], rows.items())
    say("\nEverything works." if found.works else "\nMend what failed, and run this again.")
