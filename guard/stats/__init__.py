"""Estimators, as pure functions over arrays."""
