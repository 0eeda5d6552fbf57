"""The KV pool of full-attention and window layers."""
