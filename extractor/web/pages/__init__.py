"""The review page: one module for each screen."""
