"""The verbs `change_test` and `threshold`."""
