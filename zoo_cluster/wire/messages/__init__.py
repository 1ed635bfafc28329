"""Every message, by the link that carries it."""
