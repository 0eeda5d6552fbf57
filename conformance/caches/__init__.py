"""The prefix caches and the page hash."""
