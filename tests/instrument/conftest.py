collect_ignore = ["transparent"]  # test_importing.py runs these under --race
