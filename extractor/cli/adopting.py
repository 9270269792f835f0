"""To be deleted once the list of commands names `moving`."""

from extractor.cli.moving import add_episode, adopt, republish

__all__ = ["add_episode", "adopt", "republish"]
