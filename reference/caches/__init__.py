"""The prefix caches, which decide what computed prefixes are kept for later requests, and which are evicted first."""
