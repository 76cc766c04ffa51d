"""`baton selftest`: checks the kernels, graphs, transports and a hand-off on this host's own device."""
