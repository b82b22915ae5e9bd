"""Picks a program for each call, runs it, and turns its results into Python's."""
