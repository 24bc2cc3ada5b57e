"""The proof, before a server takes traffic, that each kind of step gives the same answer."""
