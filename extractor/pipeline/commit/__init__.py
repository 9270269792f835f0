"""The last stage, and the one way that episodes change."""
