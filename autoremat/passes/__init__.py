"""Passes: each turns one `Step` into another that gives the same results in less memory."""
