"""The version, and what all packages share: errors, types, threads, tables and file writing."""

__version__ = "0.4.1"
