"""The limits on the calls to a provider: how they are found, shared and enforced."""
