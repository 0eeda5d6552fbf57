"""The trees live on the host. A node keeps one slot per page on the device, and its key as bytes."""
