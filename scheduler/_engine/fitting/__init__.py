"""Fits needs into a host's providers and its pools'. If there is a way, it is found.

`fitter` is the way in. It hands hosts that look alike to one `problem`, which `bounds` may refuse
by counting, and which `tree_search` otherwise solves. `sieve` settles a fleet in a few searches.
"""
