"""The KV pool of full-attention and linear layers."""
