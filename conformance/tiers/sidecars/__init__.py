"""The tiered cache whose pages carry index keys, scales and a draft model's rows beside the KV."""
