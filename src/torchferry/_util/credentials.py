"""Keeps the passwords and tokens in URLs, connection strings and headers out of messages."""

import re

_NAMES = "token|key|secret|password|pwd|auth|sig|signature|credential"
_CREDENTIALS = re.compile(
    "|".join(
        [
            r"(?<=://)[^/\s:]*:[^\s@]+(?=@)",  # a user and a password, which may hold a slash or a quote
            r"(?<=://)[^/\s]+(?=@)",
            rf"""(?<=[?&;])[\w-]*(?:{_NAMES})=[^&;\s'"]+""",
            r"""(?<=password=)[^&;\s'"]+""",
            r"(?<=Bearer )[\w.~+/=-]{8,}",
        ]
    ),
    re.IGNORECASE,
)


def hidden(text: str) -> str:
    """Returns `text` with `***` in place of each credential that is recognized."""
    return _CREDENTIALS.sub("***", text)
