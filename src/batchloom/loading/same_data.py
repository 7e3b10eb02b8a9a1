"""Whether the ranks have the same rows in the same order."""

from __future__ import annotations

from batchloom.core.errors import BatchError
from batchloom.distributed.agreement import differences
from batchloom.distributed.lockstep import Lockstep
from batchloom.loading.digest import digest_fields, digest_sample
from batchloom.loading.sources import IndexedRows, Source, UsersStream

_REREADINGS, _COMPARED_ROWS = 3, 1024


def require_same_rows(source: Source, lockstep: Lockstep, advice: str) -> None:
    """For data with a length. Of streams it only makes sure that every rank has one."""
    lengths = lockstep.share(len(source) if isinstance(source, IndexedRows) else None)
    if len(set(lengths)) > 1:
        raise BatchError(f"the ranks have different data, of {lengths} rows. {advice}")
    if not isinstance(source, IndexedRows):
        return
    own = digest_sample(source)
    if not (differing := differences(lockstep.share(own))):
        return
    # A field that a dataset draws anew for each reading, as augmentation does, says nothing about the ranks.
    again = [] if source.is_stored else [digest_sample(source) for _ in range(_REREADINGS)]
    drawn = {name for theirs in lockstep.share(list(differences([own, *again]))) for name in theirs}
    for name, (first, other) in differing.items():
        if name not in drawn:
            raise BatchError(
                f"the ranks have different data: rank {first} and rank {other} have other rows, or the same in "
                f"another order. {advice}",
                field=name or None,
            )


def streams_differ(stream: UsersStream, rows: int, lockstep: Lockstep) -> bool:
    """Whether each rank's stream is its own, by the first `rows` of each. They are left for the first pass."""
    head = stream.peek(rows)
    heads = lockstep.share([len(head), digest_fields(head.data) if len(head) else {}])
    if all(theirs == heads[0] for theirs in heads):
        return False
    if empty := [rank for rank, (number, _) in enumerate(heads) if not number]:
        raise BatchError(f"the streams of the ranks {empty} have no rows, so they cannot take the others' steps.")
    own = [str(digest_fields(head.span(row, row + 1))) for row in range(min(len(head), _COMPARED_ROWS))]
    firsts = lockstep.share(None if lockstep.ranks.rank else own)[0]
    # Rows that often repeat within one stream prove nothing by coming up in another.
    is_reordered = len(set(own) & set(firsts)) > len(own) / 2 and any(map(str.__ne__, own, firsts))
    if any(lockstep.share(is_reordered)):
        raise BatchError(
            "the ranks' streams have the same rows in another order, so rows would be lost or repeated. "
            "Shuffle them with the same seed on every rank."
        )
    return True
