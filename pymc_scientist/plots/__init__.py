"""Plots. Each is one call, and returns a Matplotlib figure."""
