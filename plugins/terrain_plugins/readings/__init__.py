"""Conclusions drawn from finished tables."""
