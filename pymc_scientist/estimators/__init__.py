"""What `train` returns: fitted surrogates and networks that can be sampled and saved."""
