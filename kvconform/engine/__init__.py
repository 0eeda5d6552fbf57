"""Runs, compares, shrinks and reports. It knows no component and no backend."""
