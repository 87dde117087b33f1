"""The standard library's blocking calls, as they behave under the controlled runtime."""
