"""Lossless export and import as JSON Lines, and adopting episodes from elsewhere.

An export leaves the vectors out, and an import computes them again.
"""
