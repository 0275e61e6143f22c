"""What a method returns, and how that becomes ArviZ data."""
