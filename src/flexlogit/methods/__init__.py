"""The statistical methods: arrays in, frozen records out."""
