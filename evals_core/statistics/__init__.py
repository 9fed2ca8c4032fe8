"""Confidence intervals and significance tests for scores.

Every run computes them, so they use `math` instead of SciPy, which is slow to import.
"""
