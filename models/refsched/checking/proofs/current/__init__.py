"""The scheduler's rules: contracts on the functions that it calls, and theorems about models of them."""
