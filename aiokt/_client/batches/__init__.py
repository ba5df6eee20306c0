"""Maps that the gateway keeps and drives."""
