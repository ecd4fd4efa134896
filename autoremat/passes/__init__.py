"""Passes, each of which turns a `Step` into one that gives the same results in less memory."""
