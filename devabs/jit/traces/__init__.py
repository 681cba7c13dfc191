"""Stores what Dynamo has made of a frame, so that another process need not trace it."""
