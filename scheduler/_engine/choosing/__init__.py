"""Chooses the hosts for a request, or says why there are none. `placer` is the way in."""
