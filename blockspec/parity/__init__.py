"""Parity checks of an export against its PyTorch module: test cases, error metrics and failure localisation."""
