"""Workers and a gateway on one host, as `baton up` and `baton demo` run them, and `baton status`."""
