"""Fits needs into a host's providers and its pools'. If there is a way, it is found.

`fitter` is the way in. It hands hosts that look alike to one `puzzle`, which `bounds` may refuse by
counting, and which `search` otherwise solves. `choosing` picks the best way, and `symmetry` keeps
identical siblings from being tried in every order. `sieve` settles a fleet in a few searches.
"""
