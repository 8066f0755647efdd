"""The compiler's own form of a model: a few kinds of node, read through strided views."""
