"""The verbs `change_test` and `threshold`."""

from flexlogit.analyses.change.fitting import fit
from flexlogit.analyses.change.options import ChangeOptions
from flexlogit.analyses.change.testing import test

__all__ = ["ChangeOptions", "fit", "test"]
