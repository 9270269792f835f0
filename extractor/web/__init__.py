"""The review page and the HTTP API that `episodes serve` runs."""
