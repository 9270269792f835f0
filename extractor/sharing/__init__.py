"""What one user's episodes and lessons show to another."""
