"""Files and frames in, checked columns out."""
