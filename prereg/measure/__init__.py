"""Items and a condition -> rows."""
