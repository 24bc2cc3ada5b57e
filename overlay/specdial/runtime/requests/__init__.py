"""Keeps each request's reply equal to a plain server's."""
