"""Turns a schedule into the `GraphModule`s that run it."""
