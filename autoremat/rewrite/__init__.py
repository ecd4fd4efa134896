"""Rewrite: passes from one `Step` to another, and from a schedule to `GraphModule` regions."""
