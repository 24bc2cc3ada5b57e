"""A server's URL and keys as people give them. No error repeats either, since it may be secret."""

import argparse
import os
import urllib.parse

from specdial.errors import SpecdialError


def base_url(url: str) -> str | None:
    """Without a trailing /v1. None if it is no server's URL, or holds a password."""
    url = url.strip()
    try:
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    if not sound or "@" in parts.netloc or not url.isprintable() or " " in url:
        return None
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def keys(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """For requests, and for admin routes."""
    return (
        _key(args.api_key, "SPECDIAL_API_KEY"),
        _key(args.admin_api_key, "SPECDIAL_ADMIN_API_KEY"),
    )


def router_key(args: argparse.Namespace) -> str | None:
    return _key(args.router_key, "SPECDIAL_ROUTER_KEY")


def _key(given: str | None, variable: str) -> str | None:
    key = (given or os.environ.get(variable, "")).strip()  # one read from a file ends in a newline
    if not (key.isascii() and key.isprintable()):
        raise SpecdialError("A key must be one line of ASCII. Check how it was copied.")
    return key or None
