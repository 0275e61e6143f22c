"""Checks of a posterior that work on the result of any method."""
