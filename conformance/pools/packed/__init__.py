"""The pools that hold quantized bytes: DSA, DeepSeek-V4, and their HiSparse device pools."""
