"""Commands that operators run beside a server. No server imports them."""
