"""Users' feedback: per-message overrides, sender preferences and correspondents."""
