"""What is fixed before any data exist: the protocol, the items and the prompts."""
