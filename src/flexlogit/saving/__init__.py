"""Saved models: their schema, their files, and the migration of older ones."""
