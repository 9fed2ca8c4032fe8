"""Scorers and targets in other languages, called as a subprocess or over HTTP."""
