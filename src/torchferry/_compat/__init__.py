"""The private names of other libraries, each behind a wrapper that `tests/compat` checks."""
