"""The stream graph and its passes. Plain data, no torch: each pass maps one immutable value to the next."""
