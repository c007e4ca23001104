"""The commands of ``python -m framefuse``, one in each module."""
