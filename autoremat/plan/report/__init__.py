"""Describes a plan to the user, as text and as an HTML page."""
