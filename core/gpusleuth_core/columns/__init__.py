"""A window of a job on a node, by columns.

`summariser` makes a Batch of what the collectors measured, on the node or from a recording. Each
rank gets its `states` and one of the `rows`, which is all that is read of most. Its `steps` and
`readings` stay packed until it is a suspect. `conversion` turns a Batch back into a FeatureBatch.
"""
