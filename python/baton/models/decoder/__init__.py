"""The one decoder that every family is a setting of.

A sublayer takes the term that the one before gave, and the residual stream. It begins with the norm that adds the two,
so that its first product can do that too, and returns its rank's term of a sum over ranks, and the stream.
"""
