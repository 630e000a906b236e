"""Every buffer that the engine will hold, and the settings under which they fit. No torch."""
