"""Fitted likelihoods and posteriors tied to their model: what `train` returns."""
