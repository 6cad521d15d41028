"""What can be wrong with a ledger, beside its being out of reach."""


class Unusable(Exception):
    """Says why and what to do. `Database` makes it an `Unavailable` with the name."""


def damaged(cause: str) -> Unusable:
    return Unusable(f"it is damaged ({cause}), and was left as it is; restore a backup")
