"""IR: a training step as ATen calls on storages, and the rules of each operator."""
