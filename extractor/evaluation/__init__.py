"""`episodes eval`: measure on past logs whether memory would have helped."""
