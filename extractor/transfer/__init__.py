"""Lossless export and import, as JSON Lines. Vectors are left out and computed again."""
