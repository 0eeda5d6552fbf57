"""The depth of a Mamba state: where it is tracked, and under which key the tree gets it."""
