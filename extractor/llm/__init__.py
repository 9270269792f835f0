"""Calling a language model: loading it, the forms of a request, pacing, errors, cost and batches."""
