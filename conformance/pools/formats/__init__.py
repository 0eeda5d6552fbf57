"""Cases of every KV pool for what a backend has only if it declares it: the fnuz formats, and slot -1 as padding."""
