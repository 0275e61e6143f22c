"""The boundary with PyMC: a model becomes functions of arrays."""
