"""The MLA pool with an index-K buffer, and the stories that Ascend ports have got wrong."""
