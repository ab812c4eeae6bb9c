"""Backbone networks, token encoding and their int8 kernels."""
