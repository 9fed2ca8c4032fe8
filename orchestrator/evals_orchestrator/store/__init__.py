"""The SQLite files of a store: one for each run and each campaign history, with all their SQL."""
