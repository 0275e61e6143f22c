"""The loop of rounds that every learning method runs, and the proposals that aim it."""
