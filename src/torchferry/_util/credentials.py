"""Keeps the passwords and tokens in URLs out of messages."""

import re

_CREDENTIALS = re.compile(
    r"""(?<=://)[^/\s'"]+(?=@)|(?<=[?&;])[\w-]*(?:token|key|secret|password|pwd|sig|signature|credential)=[^&;\s'"]+""",
    re.IGNORECASE,
)


def hidden(text: str) -> str:
    return _CREDENTIALS.sub("***", text)
