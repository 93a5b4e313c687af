"""`explore`: the three jobs run side by side, under one error rate."""
