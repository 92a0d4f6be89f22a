"""Dynamo's graphs: Triton launches as nodes, and the regions of a graph that can be captured."""
