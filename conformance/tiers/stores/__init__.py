"""The storage protocol, for any store and for one in a folder."""
