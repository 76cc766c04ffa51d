"""The ways in which tokens reach their experts. `select.open_dispatcher` chooses one."""
