"""A terminal chat and model explorer for TPU VMs."""

__version__ = "0.1.0"
