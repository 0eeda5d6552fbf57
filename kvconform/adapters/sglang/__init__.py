"""The installed SGLang, with whatever port is plugged into it. A family's module names its components in `PARTS`."""
