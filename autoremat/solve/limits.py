"""The size of the largest step that is planned."""

MAX_OPS = 200_000
"""The largest step that is planned. A 126-layer Llama has about 14,000 ops."""


def require_plannable(op_count: int) -> None:
    if op_count > MAX_OPS:
        raise ValueError(
            f"This step has more than {MAX_OPS:,} operators, the most that autoremat plans. "
            "Optimize a part of the model, or shorten the loop that it unrolls."
        )
