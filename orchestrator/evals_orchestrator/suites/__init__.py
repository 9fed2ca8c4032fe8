"""Suite files: their schema, their loading into suites, and their reference."""
