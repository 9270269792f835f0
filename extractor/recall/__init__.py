"""From a live conversation to the block in its prompt."""
