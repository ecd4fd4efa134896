"""Finds the bytes, time and workspace of each call, and gathers them into a solver's `Problem`."""
