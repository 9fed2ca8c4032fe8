"""The `conversation` target: its participants, its tools, and the loop that runs them."""
