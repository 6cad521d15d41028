"""Chooses the hosts for a request, or says why there are none. `placing` is the way in."""
