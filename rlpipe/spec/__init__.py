"""The types that every layer shares: settings, spaces, turns, fragments, metrics and errors. No torch or Ray."""
