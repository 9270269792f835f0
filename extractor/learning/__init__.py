"""What is learnt beyond extraction: tasks, lessons, preferences, feedback and corrections."""
