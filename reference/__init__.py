"""The specification, as plain PyTorch on the CPU: lists and loops, obvious before fast.

A docstring that ends with "Rules:" and a list of ids names the rules in docs/rules.md that its code implements.

The code of a call shows only what a legal call does. What makes it legal is in the module `preconditions` of the same
folder, which the code calls before it changes anything. An illegal call raises IllegalCallError there.

Where SGLang's releases differ, a config field whose name ends in `_rule` chooses among classes or functions, each of
which has one release's behaviour.
"""
