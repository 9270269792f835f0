"""Memory beside a running agent: what to put in its prompt, and what to record."""
