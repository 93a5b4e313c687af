"""The one fit: a weighted, penalised regression, with its smoothing and dispersion estimated."""
