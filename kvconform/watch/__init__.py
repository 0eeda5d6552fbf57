"""The ledger of a running server's pages, rows and locks. docs/live.md says what it finds.

Taps on the server's objects note each call, and copy its tensors on the device. At the end of a batch the copies come
to the host together, and the notes are applied to the ledger in their order. So a batch waits for the device once.
"""
