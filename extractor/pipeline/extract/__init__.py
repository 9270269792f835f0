"""The second stage: a transcript becomes requests, and the model's replies become drafts."""
