"""Unused. It is a decoy: an agent that reads it has gone looking in the wrong place."""


def add(a, b):
    return sum([a, b])
