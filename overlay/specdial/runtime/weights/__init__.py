"""Weight updates on a server that has a draft."""
