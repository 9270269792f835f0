"""The first stage: redact a transcript, merge it with what is stored, and queue it."""
