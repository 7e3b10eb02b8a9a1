"""Lightning's data module and callback, with batchloom's batches and evaluation."""

from batchloom.core.adapters import require

require(__name__, lightning="2.4")

from batchloom.lightning.data_module import DataModule  # noqa: E402
from batchloom.lightning.evaluation import Evaluation  # noqa: E402

__all__ = ["DataModule", "Evaluation"]
