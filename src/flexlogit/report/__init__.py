"""Text, plots and HTML, drawn from plain tables."""
