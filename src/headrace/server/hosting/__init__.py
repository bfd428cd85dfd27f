"""The models behind one port: one that is always loaded, or several that come and go."""
