"""The DeepSeek-V4 compressor: its two planners, its step, and the windows that the step gathers."""
