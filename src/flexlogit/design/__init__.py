"""Formulas and their terms: learn an encoding once, replay it to predict."""
