"""Questions to a run, on its dev items alone (docs/explore.md). Not hashed, and exploratory."""
