"""File utilities: text, gzip, JSON and YAML readers, atomic writes and an external sort."""
