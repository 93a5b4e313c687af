"""The verb `smooth`."""
