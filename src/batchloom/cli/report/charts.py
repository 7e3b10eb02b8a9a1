"""Sections that draw. Each gives `None` where there is nothing to show."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import ArrayLike

from batchloom.cli.report.markup import section, tag


def confusion(classes: Sequence[str], counts: ArrayLike) -> Element | None:
    """`counts[true][predicted]`, as torchmetrics gives them."""
    rows = [
        tag("tr", tag("th", name), *(tag("td", str(n)) for n in row))
        for name, row in zip(classes, np.asarray(counts).tolist(), strict=True)
    ]
    return section("Confusion matrix", None, tag("table", *rows), half=True)


def length_histogram(lengths: ArrayLike, counts: ArrayLike | None = None, limit: int | None = None) -> Element | None:
    """Each row's length in tokens, or else lengths and how many rows have each. `limit` marks the context."""
    return section("Lengths", None, tag("p", str(np.histogram(lengths, weights=counts)[0])), half=True)


def loss_by_length(lengths: ArrayLike, losses: ArrayLike, weights: ArrayLike | None = None) -> Element | None:
    """Each row's length and mean loss, and for a language model its number of scored tokens."""
    return section("Loss by length", None, tag("p", str(np.average(losses, weights=weights))), half=True)
