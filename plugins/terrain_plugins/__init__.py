"""The plugins that ship with terrain. They use its public API alone."""
