"""The built-in backends. Each is a plugin, and imports its heavy parts late."""
