"""Matrices with their cached algebra, and the mathematics of chance. Written once for NumPy and torch."""
