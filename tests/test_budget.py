import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoremat.budget import Budget, format_bytes, parse_budget


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ("9MiB", 9 << 20),
        ("9 mib", 9 << 20),
        ("9Mi", 9 << 20),
        ("0.009GB", 9_000_000),
        (" 9,000 kB ", 9_000_000),
        ("8 gb", 8 * 10**9),
        ("8G", 8 * 10**9),
        ("8\u00a0GiB", 8 << 30),
        (".5GiB", 1 << 29),
        ("1,024MB", 1_024_000_000),
        ("9_000_000", 9_000_000),
        ("9e6", 9_000_000),
        ("4096 bytes", 4096),
        (9_000_000, 9_000_000),
        (8e9, 8 * 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_sizes(given, count):
    assert parse_budget(given) == Budget("bytes", count)


@pytest.mark.parametrize(
    ("given", "share"),
    [("50%", 0.5), ("12.5 %", 0.125), ("150%", 1.5), (0.5, 0.5), ("0.5", 0.5), (1.0, 1)],
)
def test_shares(given, share):
    assert parse_budget(given) == Budget("share", share)


def test_words():
    assert (parse_budget(" MIN "), parse_budget("auto")) == (Budget("min"), Budget("auto"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("1,5GB", "comma"),
        ("0,500GB", "comma"),
        ("1.024.000", "Cannot read the number"),
        (8, '"8GiB"'),
        ("8", '"8GiB"'),
        (1, '"1GiB"'),
        (1.5, '"1.5GiB"'),
        ("8 gigs", "unknown unit"),
        ("-1GB", "positive"),
        ("0%", "positive"),
        (0, "positive"),
        (float("nan"), "finite"),
        (float("inf"), "finite"),
        ("", "Cannot read"),
        ("half", "Cannot read"),
        ("8GB 2MB", "Cannot read"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        parse_budget(given)


@pytest.mark.parametrize("given", [None, True, b"8GB", [8]])
def test_other_types_are_refused(given):
    with pytest.raises(TypeError, match=type(given).__name__):
        parse_budget(given)


@given(st.text("0123456789.,_e+-% kmgib", max_size=8))
def test_any_text_is_a_budget_or_a_value_error(text):
    try:
        budget = parse_budget(text)
    except ValueError as error:
        assert "budget" in str(error)
    else:
        assert budget.amount >= 0


@given(st.integers(1, 2**50))
def test_a_printed_size_can_be_typed_back(count):
    assert parse_budget(format_bytes(count)).amount == pytest.approx(count, rel=0.05)
