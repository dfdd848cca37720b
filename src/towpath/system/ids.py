"""Random ids for messages."""


def random_uuid() -> str:
    """Return a new UUID, as text."""
    import uuid  # It is slow to import, and most graphs have no messages.

    return str(uuid.uuid4())
