"""What code can read from words and tool output, without a model."""
