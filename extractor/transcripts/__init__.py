"""What code can read from a transcript, or make of it, without a model."""
