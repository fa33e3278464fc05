"""Context parallelism: each rank of a group runs token-wise ops on its share of a micro-batch's lists.

All else is replicated, the loss included. Each collective's backward is its adjoint, so the ranks' gradients of a
replicated value may differ, and their mean is the true one. That mean is taken once, with data parallelism's.
"""
