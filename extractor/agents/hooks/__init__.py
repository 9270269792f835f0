"""Memory for Claude Code, Codex and Gemini CLI through their hooks.

Each event starts `client`, which passes it to the db's `helper` process. There `sessions` does the work.
`client`, `events` and `workspace` import only the standard library, since a person waits for them.
"""
