"""The cases of speculative decoding's index functions."""
