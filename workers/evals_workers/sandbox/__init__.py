"""Isolated execution of untrusted Python code."""
