"""Tape: captures Python that does not trace, by writing down each operator as it runs."""
