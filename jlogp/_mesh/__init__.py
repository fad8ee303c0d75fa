"""Split a call over the devices of a mesh, and merge their results."""
