"""Writes and checks the folder that tests and times Husk on a machine with a GPU."""
