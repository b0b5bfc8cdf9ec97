"""A call as a graph of values, for changes that need more than one operation to see.

`program` traces the call once. `edits` then makes the call in one walk, with a table of changes by
each equation's address.
"""
