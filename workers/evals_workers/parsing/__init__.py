"""Parsing of model outputs for the built-in scorers: numbers, choices, JSON, code and words."""
