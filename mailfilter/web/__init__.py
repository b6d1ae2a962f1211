"""The web pages, and the templates that the digest and `evaluate --html` share with them.

`language`, `rendering` and `digest` need only the core dependencies. The rest needs the `web` extra.
"""
