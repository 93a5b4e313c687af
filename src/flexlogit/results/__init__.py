"""What the verbs return: tidy tables, prediction and saving."""
