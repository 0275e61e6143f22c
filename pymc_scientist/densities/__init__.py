"""Conditional densities of arrays. They know nothing of models, budgets or rounds."""
