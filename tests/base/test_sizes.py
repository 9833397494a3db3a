import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchkeel.base.errors import UsageError
from torchkeel.base.sizes import MAX_SIZE, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("4GiB", 4 << 30),
        ("4 GB", 4 * 10**9),
        ("4g", 4 << 30),
        ("4gb", 4 * 10**9),
        ("512Mi", 512 << 20),
        ("1.5G", 3 << 29),
        (".5 kib", 512),
        ("1073741824", 1 << 30),
        ("1_000 bytes", 1000),
        ("2e9", 2 * 10**9),
        (" 4\N{NO-BREAK SPACE}GIB\r\n", 4 << 30),
        (77, 77),
    ],
)
def test_sizes_are_read_as_people_type_them(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("0", "zero"),
        ("0.0GiB", "zero"),
        (0, "zero"),
        ("-1G", "negative"),
        (-5, "negative"),
        ("NaN", "NaN"),
        ("inf", "infinite"),
        ("1,500M", "ambiguous"),
        ("4 gigs", "'gigs' is unknown"),
        ("0.5", "needs a unit"),
        ("", "empty"),
        ("GiB", "not a number"),
        ("1 500 M", "not a number"),
        ("9999P", "at most"),
        ("9" * 5000, "at most 64 characters"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_bad_sizes_are_refused_by_name(text, reason):
    with pytest.raises(UsageError, match=reason):
        parse_size(text)


@pytest.mark.parametrize("value", [1.5, None, True])
def test_other_types_are_type_errors(value):
    with pytest.raises(TypeError):
        parse_size(value)


@given(st.text("0123456789.,_eE+- kKmMgGiIbB\n\0é٣", max_size=12))
def test_any_text_is_a_size_or_a_refusal(text):
    try:
        count = parse_size(text)
    except UsageError:
        return
    assert 0 < count <= MAX_SIZE


@given(st.integers(1, MAX_SIZE // 2))
def test_formatted_sizes_read_back_to_three_digits(count):
    assert parse_size(format_size(count)) == pytest.approx(count, rel=0.005)


def test_rounding_never_shows_1024_of_a_unit():
    assert [format_size(n) for n in (0, 1023, 2**20 - 1, -(3 << 29))] == [
        "0 B",
        "1023 B",
        "1.00 MiB",
        "-1.50 GiB",
    ]
