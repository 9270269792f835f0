"""The third stage: a draft gets the transcript's facts and an outcome, and becomes an episode."""
