"""From raw columns to the formula of a model that predicts well."""
