"""The intermediate form: a training step as ATen calls on storages, and each operator's rules."""
