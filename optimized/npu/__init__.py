"""The classes and layouts that only the Ascend backends have."""
