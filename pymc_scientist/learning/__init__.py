"""Learners: from arrays of simulations to a likelihood or a posterior. They never see a model."""
