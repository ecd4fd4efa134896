"""Chooses the variant of a step, and the schedule, that fit a model's budget."""
