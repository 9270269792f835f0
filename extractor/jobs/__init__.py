"""When conversations pass through the pipeline: now, in bulk, or by a worker."""
