"""Captures Python that does not trace, by writing each operator on a tape as it runs.

An *entry* is one call on the tape, and a *slot* is one version of one storage. Autograd saves
*handles* in place of tensors. The *survey*, in `run/recorded`, then runs the backward pass on fake
tensors, with the help of `foreign_nodes`, `gradients` and `meter`.
"""
