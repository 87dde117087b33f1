from running import both_orders  # noqa: F401
