"""Saved programs and saved state dictionaries. docs/files.md has the formats."""
