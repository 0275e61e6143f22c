"""Torch modules and their training. Imported only when a network is needed."""
