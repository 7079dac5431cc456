"""Held-out rows -> figures -> H1-H5 and the answer."""
