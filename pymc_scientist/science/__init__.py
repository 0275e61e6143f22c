"""Weighing hypotheses, choosing experiments, and the loop that joins them."""
