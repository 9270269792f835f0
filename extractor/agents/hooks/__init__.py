"""Memory for Claude Code, Codex and Gemini CLI through their hooks. Each event is a new process."""
