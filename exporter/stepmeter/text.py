"""Makes other people's text safe to show."""


def printable(text: str) -> str:
    """Spell out newlines, escape codes and other control characters, so that they cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
