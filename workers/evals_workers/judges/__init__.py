"""Model judges: their prompts, the parsing of their verdicts, and panels."""
