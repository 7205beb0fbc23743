"""Reads tables, as people save them, into columns of numbers and times."""
