"""Baselines, comparison with them, and the gate that turns a run into a verdict."""
