"""Readers and writers for each format, shards and Zarr stores."""
