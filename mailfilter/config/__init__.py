"""Configuration: `settings` declares the settings, and `loading` reads them from flags, variables and config.toml."""
