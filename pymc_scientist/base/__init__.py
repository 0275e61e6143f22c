"""Plumbing that every layer uses: named columns, option checks, progress and the file format."""
