"""Planning: finds the variant of a step, and its schedule, that suit a model's budget."""
