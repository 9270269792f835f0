"""The stages that a conversation passes, in order: accept, extract, judge, commit."""
