"""From fitted models to a paper's numbers.

Functions here take `members`: one model, or the same model fitted to each of several imputations.
"""
