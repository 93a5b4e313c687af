"""Each verb from start to end: prepare the data, run the method, assemble the result."""
