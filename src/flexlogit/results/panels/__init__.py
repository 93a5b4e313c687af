"""What each result's plots show. `report.plots` draws them."""
