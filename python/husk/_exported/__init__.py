"""`Program.to_exported_program`."""
