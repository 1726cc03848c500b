"""Numbers and names, as every screen and page writes them."""

import doctest
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import terrain
from terrain import formatting


def test_the_examples_hold():
    outcome = doctest.testmod(formatting, extraglobs={"terrain": terrain})
    assert outcome.attempted and not outcome.failed


@given(st.floats(-30, 8), st.sampled_from([1, -1]))
def test_a_share_keeps_two_digits_however_small(exponent, sign):
    share = sign * 10**exponent
    shown = terrain.format_percent(share).removesuffix("%").replace(",", "")
    assert float(shown) / 100 == pytest.approx(share, rel=0.05, abs=0)


@given(st.floats(-11, 12), st.sampled_from([1, -1]))
def test_a_number_is_short_and_never_reads_as_zero(exponent, sign):
    shown = terrain.format_number(sign * 10**exponent)
    assert len(shown) <= 8 and sign * float(shown) > 0


@given(st.text("ab_*`[]()<>&|#!~\\:/.", min_size=1))
def test_markdown_shows_a_name_as_it_is(name):
    table = f"| name |\n|---|\n| {terrain.escape_markdown(name)} |"
    cell = MarkdownIt().enable(["table", "strikethrough"]).render(table).split("<td>")[1].split("</td>")[0]
    assert "<" not in cell and unescape(cell) == name
