"""Timing of untrusted code. `evaluation` runs outside the sandbox, and the other modules inside.

This file is also mounted as the `__init__.py` of every package in the sandbox, so it has no code.
"""
