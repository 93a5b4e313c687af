"""Speed beside the peers. `make bench` runs everything and writes docs/speed.md."""
