"""`Refusal`, which any layer may raise while an object is being packed."""


class Refusal(Exception):
    """Raised by a reducer, to say why an object cannot cross and what the user should do.

    torchferry adds the object's path and reports it in `explain` and in `CrossingError`, so callers never catch this.

    Example:
        ```python
        def reduce_session(session):
            if session.in_transaction:
                raise torchferry.Refusal("connection", "It is in a transaction.", "call commit() first")
            return type(session), (session.url,)


        torchferry.register("warehouse.Session", reduce_session)
        ```

    Args:
        code: A short name for the kind of problem, for programs to test. It may be one of your own.
        reason: A whole sentence on why the object cannot cross.
        fix: What to do, as a phrase that follows "fix:".
    """

    __module__ = "torchferry"

    def __init__(self, code: str, reason: str, fix: str) -> None:
        super().__init__(code, reason, fix)
        self.code, self.reason, self.fix = code, reason, fix

    def __str__(self) -> str:
        return f"{self.reason} Fix: {self.fix}"
